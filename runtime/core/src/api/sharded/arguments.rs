//! What a user's kernel can be run on.

use super::{Layout, Scalar, Sharded};
use crate::device::backend::program::Shape;
use crate::memory::storage::View;
use crate::{Buffer, Element};

/// What [`Kernel::run`](crate::Kernel::run) takes: one argument, or a tuple of up to 12. Arguments
/// whose number or types are known only at run time can be a `&[Box<dyn Arguments>]`.
///
/// | argument | for |
/// | --- | --- |
/// | `&Sharded<T>` | a parameter that is each element in turn; or a table, which is then each rank's shard |
/// | a `T`, or `[T; N]` for a vector | a parameter that is the same for all elements |
/// | `&Scalar<T>` | the same, from the devices |
/// | `&[Buffer<T>]` or `&Vec<Buffer<T>>`, one for each rank | a table; or a parameter, if they have one element |
///
/// An array or a `Vec` of buffers can also be passed by value.
pub trait Arguments: Sealed {}

/// Keeps the set of arguments closed.
pub trait Sealed {
    #[doc(hidden)]
    fn list(&self, list: &mut List);
}

/// The arguments of a run, in order.
#[derive(Default)]
#[expect(missing_debug_implementations, reason = "no program can name it")]
pub struct List(pub(super) Vec<Argument>);

#[derive(Clone)]
pub(super) struct Argument {
    pub(super) shape: Shape,
    pub(super) layout: Option<Layout>,
    /// One for each rank, unless it is a value.
    pub(super) views: Vec<View>,
    pub(super) value: [u32; 4],
}

pub(super) fn shapes(arguments: &[Argument]) -> Vec<Shape> {
    arguments.iter().map(|argument| argument.shape).collect()
}

impl List {
    pub(super) fn of(arguments: impl Arguments) -> Vec<Argument> {
        let mut list = Self::default();
        arguments.list(&mut list);
        list.0
    }

    fn values<T: Element>(&mut self, values: &[T]) {
        let mut value = [0; 4];
        // Too many are refused later, by their shape.
        let bytes = bytemuck::cast_slice::<_, u8>(values).iter();
        (bytemuck::bytes_of_mut(&mut value).iter_mut().zip(bytes)).for_each(|(to, &b)| *to = b);
        self.0.push(Argument {
            shape: Shape::Values(T::DTYPE, values.len()),
            layout: None,
            views: Vec::new(),
            value,
        });
    }

    fn buffers<T: Element>(&mut self, buffers: &[Buffer<T>], layout: Option<&Layout>) {
        let shape = match layout {
            Some(_) => Shape::Elements(T::DTYPE),
            None => Shape::Buffer {
                dtype: T::DTYPE,
                is_single: buffers.iter().all(|buffer| buffer.len() == 1),
            },
        };
        self.0.push(Argument {
            shape,
            layout: layout.cloned(),
            views: buffers.iter().map(|buffer| buffer.view.clone()).collect(),
            value: [0; 4],
        });
    }
}

macro_rules! arguments {
    ($([$($generics:tt)*] $type:ty: |$this:ident, $list:ident| $body:expr;)*) => {$(
        impl<$($generics)*> Arguments for $type {}
        impl<$($generics)*> Sealed for $type {
            fn list(&self, $list: &mut List) {
                let $this = self;
                $body
            }
        }
    )*};
}

arguments! {
    [T: Element] T: |value, list| list.values(&[*value]);
    [T: Element, const N: usize] [T; N]: |values, list| list.values(values);
    [T: Element] &Sharded<T>: |array, list| list.buffers(&array.shards, Some(&array.layout));
    [T: Element] &Scalar<T>: |scalar, list| list.buffers(scalar.buffers(), None);
    [T: Element] &[Buffer<T>]: |buffers, list| list.buffers(buffers, None);
    [T: Element] &Vec<Buffer<T>>: |buffers, list| list.buffers(buffers, None);
    [T: Element] Sharded<T>: |array, list| list.buffers(&array.shards, Some(&array.layout));
    [T: Element] Vec<Buffer<T>>: |buffers, list| list.buffers(buffers, None);
    ['b] &[Box<dyn Arguments + 'b>]: |all, list| all.iter().for_each(|it| it.list(list));
}

/// Tuples of these members, and of every shorter tail of them.
macro_rules! tuples {
    () => {};
    ($first:ident $first_type:ident $($name:ident $type:ident)*) => {
        arguments! {
            [$first_type: Arguments $(, $type: Arguments)*] ($first_type, $($type,)*): |tuple, list| {
                let ($first, $($name,)*) = tuple;
                $first.list(list);
                $($name.list(list);)*
            };
        }
        tuples!($($name $type)*);
    };
}

tuples!(a A b B c C d D e E f F g G h H i I j J k K l L);
