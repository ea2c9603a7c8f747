//! The collectives, each in four forms: on a rank or a whole group, blocking or started.

mod dynamic;
mod notes;
mod part;
mod point_to_point;
#[cfg(feature = "wgpu-30")]
mod shared_submit;
mod split;
mod start;

use std::borrow::Borrow;

use allfold_plan::{Collective, even_split};

use self::part::Part;
use self::start::Parts;
pub use self::start::Start;
use crate::{Buffer, Element, Group, Op, Pending, Rank, Report, Result};

/// Defines the four forms of each collective from its arguments and one rank's [`Part`].
///
/// A group takes a slice of each argument before the `;`, with an entry for each of its ranks.
/// One in brackets comes first, but is shared like those after the `;`.
macro_rules! collectives {
    ($(
        $(#[$doc:meta])*
        fn $name:ident$(<$element:ident>)?($([$first:ident: $first_type:ty],)? $($each:ident: $each_type:ty),*; $($shared:ident: $shared_type:ty),*)
            = $collective:ident, |$part:ident| $body:expr;
    )*) => {
        impl Rank {$(
            $(#[$doc])*
            pub fn $name$(<$element: Element>)?(
                &self, $($first: $first_type,)? $($each: &$each_type,)* $($shared: $shared_type,)*
            ) -> Result<Report> {
                Start::blocking(self).$name($($first,)? $($each,)* $($shared,)*)?.wait()
            }
        )*}

        impl Start<'_, Rank> {$(
            #[doc = concat!("Starts [`Rank::", stringify!($name), "`].")]
            pub fn $name$(<$element: Element>)?(
                self, $($first: $first_type,)? $($each: &$each_type,)* $($shared: $shared_type,)*
            ) -> Result<Pending> {
                let $part = Part::new(self.on, Collective::$collective);
                self.launch(smallvec::smallvec![$body])
            }
        )*}

        impl Group {$(
            #[doc = concat!("[`Rank::", stringify!($name), "`] on every rank, from one thread.")]
            pub fn $name$(<$element: Element>)?(
                &self, $($first: $first_type,)? $($each: &[impl Borrow<$each_type>],)* $($shared: $shared_type,)*
            ) -> Result<Report> {
                Start::blocking(self).$name($($first,)? $($each,)* $($shared,)*)?.wait()
            }
        )*}

        impl Start<'_, Group> {$(
            #[doc = concat!("Starts [`Group::", stringify!($name), "`].")]
            pub fn $name$(<$element: Element>)?(
                self, $($first: $first_type,)? $($each: &[impl Borrow<$each_type>],)* $($shared: $shared_type,)*
            ) -> Result<Pending> {
                let lengths = [$((stringify!($each), $each.len())),*];
                let parts = each_rank(self.on, Collective::$collective, &lengths, |_local, $part| {
                    $(let $each: &$each_type = $each[_local].borrow();)*
                    $body
                });
                self.launch(parts)
            }
        )*}
    };
}

/// A part for each rank of `group`, if every named slice has an entry for each.
fn each_rank<'a>(
    group: &'a Group,
    collective: Collective,
    lengths: &[(&str, usize)],
    fill: impl Fn(usize, Part<'a>) -> Part<'a>,
) -> Parts<'a> {
    let wrong = wrong_length(group, lengths);
    let part = |(local, rank)| match (Part::new(rank, collective), &wrong) {
        (part, Some(why)) => part.refuse(why),
        (part, None) => fill(local, part),
    };
    group.ranks().iter().enumerate().map(part).collect()
}

fn wrong_length(group: &Group, lengths: &[(&str, usize)]) -> Option<String> {
    let ranks = group.ranks().len();
    let (name, length) = lengths.iter().find(|(_, length)| *length != ranks)?;
    Some(format!(
        "`{name}` has {length} entries, not one for each of the {ranks} ranks"
    ))
}

collectives! {
    /// Combines the ranks' buffers element by element, and leaves the result in each.
    ///
    /// ```
    /// use allfold::{Group, Op};
    ///
    /// let group = Group::builder().ranks(3).build()?;
    /// let sums = group.run(|rank| {
    ///     let x = rank.upload(&[rank.index() as f32; 4])?;
    ///     rank.all_reduce(&x, Op::Sum)?;
    ///     x.to_vec()
    /// })?;
    /// assert_eq!(sums, [[3.0; 4]; 3]);
    /// # Ok::<(), allfold::Error>(())
    /// ```
    fn all_reduce<T>(buffer: Buffer<T>; op: Op)
        = AllReduce, |part| part.data(Some(buffer), Some(buffer)).op(op);

    /// As [`all_reduce`](Self::all_reduce), with the result in `output`. The two must have the same
    /// length, and must either be exactly the same range or not overlap.
    fn all_reduce_into<T>(input: Buffer<T>, output: Buffer<T>; op: Op)
        = AllReduce, |part| part.data(Some(input), Some(output)).same_lengths().op(op);

    /// [`all_reduce`](Self::all_reduce) of each of `tensors`, in one call that moves them together.
    ///
    /// The results have the same bits as those of separate calls, except for floats under
    /// [`Ring`](crate::Algorithm::Ring). The ring's order depends on where an element lies in the
    /// message, and the whole list is one message, with each tensor padded to a multiple of 16
    /// bytes.
    fn all_reduce_list<T>(tensors: [Buffer<T>]; op: Op)
        = AllReduce, |part| part.tensors::<T>(tensors).op(op);

    /// Combines the ranks' buffers into the root's. The others are left as they are.
    fn reduce<T>(buffer: Buffer<T>; op: Op, root: usize)
        = Reduce, |part| {
            let output = (part.rank.index == root).then_some(buffer);
            part.data(Some(buffer), output).op(op).root(root)
        };

    /// As [`reduce`](Self::reduce), with the result in `output`, which only the root needs.
    fn reduce_into<T>(input: Buffer<T>; output: Option<&Buffer<T>>, op: Op, root: usize)
        = Reduce, |part| {
            let output = output.filter(|_| part.rank.index == root);
            part.data(Some(input), output).same_lengths().op(op).root(root)
        };

    /// Copies the root's buffer into every other rank's.
    ///
    /// ```
    /// # let group = allfold::Group::builder().ranks(3).build()?;
    /// let x = group.shard(&[10u32, 20, 30])?;
    /// group.broadcast(x.shards(), 1)?;
    /// assert_eq!(x.to_vec()?, [20, 20, 20]);
    /// # Ok::<(), allfold::Error>(())
    /// ```
    fn broadcast<T>(buffer: Buffer<T>; root: usize)
        = Broadcast, |part| {
            let is_root = part.rank.index == root;
            part.data(is_root.then_some(buffer), (!is_root).then_some(buffer)).root(root)
        };

    /// Joins the ranks' inputs, in rank order, into every rank's `output`.
    ///
    /// Inputs may differ in length. `input` must not overlap `output`, unless it is exactly the
    /// slice of `output` that this rank fills.
    ///
    /// ```
    /// # let group = allfold::Group::builder().ranks(3).build()?;
    /// let joined = group.run(|rank| {
    ///     let own = rank.upload(&vec![rank.index() as u8; rank.index()])?;
    ///     let all = rank.zeros(3)?;
    ///     rank.all_gather(&own, &all)?;
    ///     all.to_vec()
    /// })?;
    /// assert_eq!(joined, [[1, 2, 2]; 3]);
    /// # Ok::<(), allfold::Error>(())
    /// ```
    fn all_gather<T>(input: Buffer<T>, output: Buffer<T>;)
        = AllGather, |part| part.data(Some(input), Some(output));

    /// As [`all_gather`](Self::all_gather), along the last axis. Every input is a matrix of `rows`
    /// rows, and each row of `output` is that row of every input, in rank order.
    ///
    /// The inputs may differ in width. `input` must not overlap `output`.
    ///
    /// ```
    /// # let group = allfold::Group::builder().ranks(2).build()?;
    /// let joined = group.run(|rank| {
    ///     let own = rank.upload::<u32>([&[1, 2, 4, 5][..], &[3, 6]][rank.index()])?;
    ///     let all = rank.zeros(6)?;
    ///     rank.all_gather_columns(&own, &all, 2)?;
    ///     all.to_vec()
    /// })?;
    /// assert_eq!(joined, [[1, 2, 3, 4, 5, 6]; 2]);
    /// # Ok::<(), allfold::Error>(())
    /// ```
    fn all_gather_columns<T>(input: Buffer<T>, output: Buffer<T>; rows: usize)
        = AllGather, |part| part.data(Some(input), Some(output)).rows(rows);

    /// As [`all_gather`](Self::all_gather), into the root's `output` alone. The other ranks need none.
    fn gather<T>(input: Buffer<T>; output: Option<&Buffer<T>>, root: usize)
        = Gather, |part| {
            let output = output.filter(|_| part.rank.index == root);
            part.data(Some(input), output).root(root)
        };

    /// Combines the ranks' inputs element by element, and gives each rank one slice of the result,
    /// in rank order.
    ///
    /// Each rank gets as many elements as its `output` has. `output` must not overlap `input`,
    /// unless it is exactly the slice of `input` whose result this rank gets.
    ///
    /// ```
    /// # let group = allfold::Group::builder().ranks(2).build()?;
    /// let shares = group.run(|rank| {
    ///     let (x, share) = (rank.upload(&[1, 2, 3, 4])?, rank.zeros::<i32>(2)?);
    ///     rank.reduce_scatter(&x, &share, allfold::Op::Sum)?;
    ///     share.to_vec()
    /// })?;
    /// assert_eq!(shares, [[2, 4], [6, 8]]);
    /// # Ok::<(), allfold::Error>(())
    /// ```
    fn reduce_scatter<T>(input: Buffer<T>, output: Buffer<T>; op: Op)
        = ReduceScatter, |part| part.data(Some(input), Some(output)).op(op);

    /// Gives each rank one slice of the root's `input`, in rank order. Each rank gets as many
    /// elements as its `output` has. Only the root needs an input. The root's `output` must not
    /// overlap it, unless it is exactly the slice that the root gets.
    fn scatter<T>([input: Option<&Buffer<T>>], output: Buffer<T>; root: usize)
        = Scatter, |part| {
            let input = input.filter(|_| part.rank.index == root);
            part.data(input, Some(output)).root(root)
        };

    /// Cuts `input` into a part for each rank, and sends part `i` to rank `i`. The parts that this
    /// rank receives are joined into `output`, in rank order.
    ///
    /// All inputs must have the same length. If that is not a multiple of the number of ranks, the
    /// first parts are one element longer than the rest.
    ///
    /// ```
    /// # let group = allfold::Group::builder().ranks(2).build()?;
    /// let rows = group.shard(&[1u32, 2, 3, 4])?;
    /// let columns = rows.zeros_like()?;
    /// group.all_to_all(rows.shards(), columns.shards())?;
    /// assert_eq!(columns.to_vec()?, [1, 3, 2, 4]);
    /// # Ok::<(), allfold::Error>(())
    /// ```
    fn all_to_all<T>(input: Buffer<T>, output: Buffer<T>;)
        = AllToAll, |part| {
            let send = even_split(input.len(), part.rank.size());
            let receive = vec![send[part.rank.index]; send.len()];
            part.data(Some(input), Some(output)).counts(&send, Some(&receive))
        };

    /// As [`all_to_all`](Self::all_to_all), with `send[i]` elements going to rank `i` and
    /// `receive[i]` coming from it. Any count may be zero.
    fn all_to_all_uneven<T>(input: Buffer<T>, send: [usize], output: Buffer<T>, receive: [usize];)
        = AllToAll, |part| part.data(Some(input), Some(output)).counts(send, Some(receive));

    /// Waits until every rank has made this call, and has finished all the work that was on its
    /// queue before.
    fn barrier(;) = Barrier, |part| part;
}
