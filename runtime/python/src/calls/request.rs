//! Reads and checks the arguments of a call, with the GIL held.

use std::sync::Arc;

use allfold::{Buffer, Op, Rank, Wire};
use allfold_plan::{DType, even_split};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use smallvec::{SmallVec, smallvec};

use super::Target;
use crate::array::{Array, Claims, Shape, Use};
use crate::error::{InvalidError, OrRaise};
use crate::info::Counting;
use crate::sharded::Sharded;
use crate::{buffer, dtype};

pub(super) type Object<'py> = Bound<'py, PyAny>;

#[derive(Clone, Copy)]
pub(super) enum Kind {
    AllReduce,
    AllReduceList,
    Reduce,
    Broadcast,
    AllGather,
    Gather,
    ReduceScatter,
    Scatter,
    AllToAll,
    Barrier,
    Send,
    Receive,
    SendReceive,
}

/// What a call does with an array.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
    Update,
}

pub(super) enum Operand {
    Buffer(Buffer<u8>),
    Array(Arc<Array>, Access),
}

/// One rank's arguments.
#[derive(Default)]
pub(super) struct Part {
    /// Several only for a list.
    pub(super) x: SmallVec<[Operand; 1]>,
    pub(super) out: Option<Operand>,
    /// Those of the last `x` and of `out`.
    shapes: [Option<Shape>; 2],
    /// The elements of an all-to-all for each peer.
    pub(super) send: Vec<usize>,
    /// `None` if it is to learn them.
    pub(super) receive: Option<Vec<usize>>,
    pub(super) to: Option<usize>,
    pub(super) source: Option<usize>,
}

/// A call as far as it has been read.
pub(super) struct Request<'a> {
    pub(super) target: &'a Target,
    pub(super) claims: &'a Claims,
    pub(super) kind: Kind,
    pub(super) op: Op,
    pub(super) root: usize,
    pub(super) dtype: Option<DType>,
    /// One for each rank of the target.
    pub(super) weights: Option<Vec<f64>>,
    pub(super) wire: Option<Wire>,
    /// Those of an all-gather along another axis than the first.
    pub(super) rows: Option<usize>,
    /// The elements in a row of an all-to-all whose counts are to be learned.
    pub(super) row_len: Option<usize>,
    /// What the other ranks must agree with.
    pub(super) shape: Option<Shape>,
    /// One for each rank of the target.
    pub(super) parts: SmallVec<[Part; 1]>,
}

/// The two array arguments.
#[derive(Clone, Copy)]
pub(super) enum Side {
    X,
    Out,
}

impl Side {
    fn name(self) -> &'static str {
        ["x", "out"][self as usize]
    }
}

impl<'a> Request<'a> {
    pub(super) fn new(target: &'a Target, claims: &'a Claims, kind: Kind) -> Self {
        Self {
            parts: target.ranks().iter().map(|_| Part::default()).collect(),
            op: Op::Sum,
            root: 0,
            dtype: None,
            weights: None,
            wire: None,
            rows: None,
            row_len: None,
            shape: None,
            target,
            claims,
            kind,
        }
    }

    pub(super) fn read_op(&mut self, op: Option<&Object<'_>>) -> PyResult<()> {
        if let Some(op) = op {
            self.op = about("op", op, || op.extract::<&str>()?.parse().or_raise(op.py()))?;
        }
        Ok(())
    }

    pub(super) fn read_weights(&mut self, weights: Option<&Object<'_>>) -> PyResult<()> {
        if let Some(weights) = weights {
            let each = |weight: &Object<'_>| weight.extract::<f64>();
            let read = || self.entries(weights)?.iter().map(each).collect();
            self.weights = Some(about("weight", weights, read)?);
        }
        Ok(())
    }

    pub(super) fn read_wire(&mut self, wire: Option<&Object<'_>>) -> PyResult<()> {
        if let Some(wire) = wire {
            let read = || match wire.extract::<&str>()? {
                "bfloat16" => Ok(Wire::Bf16),
                "float16" => Ok(Wire::F16),
                name => name.parse().or_raise(wire.py()),
            };
            self.wire = Some(about("wire", wire, read)?);
        }
        Ok(())
    }

    /// Reads the axis along which an all-gather joins, and checks the shapes for it.
    pub(super) fn read_axis(&mut self, axis: Option<&Object<'_>>) -> PyResult<()> {
        self.share_shape(Side::Out)?;
        let shape = self.shape.clone().unwrap_or_default();
        let read = |axis: &Object<'_>| {
            let (asked, axes) = (axis.extract::<isize>()?, shape.len() as isize);
            match asked == 0 || (-axes..axes).contains(&asked) {
                true => Ok(asked.rem_euclid(axes.max(1)) as usize),
                false => Err(InvalidError::new_err(format!(
                    "`out` has shape {shape:?}, and so no axis {asked}"
                ))),
            }
        };
        let axis = axis.map_or(Ok(0), |axis| about("axis", axis, || read(axis)))?;
        if axis == 0 {
            return self.check_rows(Side::Out);
        }
        self.rows = Some(shape[..axis].iter().product());
        self.check_shapes(&format!("they may differ only in axis {axis}"), |x, out| {
            x.len() == out.len() && (0..x.len()).all(|it| it == axis || x[it] == out[it])
        })
    }

    pub(super) fn read_root(&mut self, root: Option<&Object<'_>>) -> PyResult<()> {
        if let Some(root) = root {
            self.root = about("root", root, || root.extract())?;
        }
        Ok(())
    }

    /// Reads a number for each rank into its `field`.
    pub(super) fn read_peers(
        &mut self,
        name: &str,
        peers: &Object<'_>,
        field: fn(&mut Part) -> &mut Option<usize>,
    ) -> PyResult<()> {
        about(name, peers, || {
            for (peer, part) in self.entries(peers)?.iter().zip(&mut self.parts) {
                *field(part) = Some(peer.extract()?);
            }
            Ok(())
        })
    }

    /// Reads an array for each rank. The root's `access` is the first, and the others' the second.
    pub(super) fn read_each(
        &mut self,
        side: Side,
        arrays: &Object<'_>,
        access: [Access; 2],
    ) -> PyResult<()> {
        about(side.name(), arrays, || {
            for (local, array) in self.entries(arrays)?.iter().enumerate() {
                let is_root = self.target.ranks()[local].index() == self.root;
                self.add(local, side, array, access[usize::from(!is_root)])?;
            }
            Ok(())
        })
    }

    /// Reads the array that only the root needs, if that rank is here.
    pub(super) fn read_roots(
        &mut self,
        side: Side,
        array: Option<&Object<'_>>,
        access: Access,
    ) -> PyResult<()> {
        let is_root = |rank: &Rank| rank.index() == self.root;
        match array.zip(self.target.ranks().iter().position(is_root)) {
            Some((array, local)) => {
                about(side.name(), array, || self.add(local, side, array, access))
            }
            None => Ok(()),
        }
    }

    /// Reads a list of arrays for each rank.
    pub(super) fn read_lists(&mut self, lists: &Object<'_>) -> PyResult<()> {
        about("xs", lists, || {
            for (local, list) in self.entries(lists)?.iter().enumerate() {
                for array in list.try_iter()? {
                    self.add(local, Side::X, &array?, Access::Update)?;
                }
            }
            Ok(())
        })
    }

    /// Reads how many rows each rank sends and receives. They are even if neither is given.
    pub(super) fn read_rows(
        &mut self,
        send: Option<&Object<'_>>,
        receive: Option<&Object<'_>>,
    ) -> PyResult<()> {
        let read = |name, counts| {
            let each = |entry: &Object<'_>| entry.extract::<Vec<usize>>();
            about(name, counts, || {
                self.entries(counts)?.iter().map(each).collect()
            })
        };
        let send: Option<Vec<_>> = send.map(|it| read("send", it)).transpose()?;
        let receive: Option<Vec<_>> = receive.map(|it| read("receive", it)).transpose()?;
        for (local, (rank, part)) in self.target.ranks().iter().zip(&mut self.parts).enumerate() {
            let [Some(x), Some(out)] = &part.shapes else {
                unreachable!("both have been read");
            };
            if x.is_empty() || x.get(1..) != out.get(1..) {
                return Err(unlike("their rows must be alike", x, out));
            }
            let row: usize = x[1..].iter().product();
            let (send, receive) = match (&send, &receive) {
                (Some(send), Some(receive)) => (send[local].clone(), Some(receive[local].clone())),
                (Some(_), None) if row == 0 => {
                    return Err(unlike("empty rows can't be counted", x, out));
                }
                (Some(send), None) => {
                    if self.shape.get_or_insert_with(|| x[1..].into())[..] != x[1..] {
                        return Err(InvalidError::new_err("`x` has arrays with unlike rows"));
                    }
                    self.row_len = Some(row);
                    (send[local].clone(), None)
                }
                (None, Some(_)) => return Err(InvalidError::new_err("`receive` needs `send`")),
                (None, None) => {
                    let send = even_split(x[0], rank.size());
                    let receive = vec![send[rank.index()]; send.len()];
                    (send, Some(receive))
                }
            };
            let elements =
                |rows: Vec<usize>| rows.into_iter().map(|it| it.saturating_mul(row)).collect();
            (part.send, part.receive) = (elements(send), receive.map(elements));
        }
        Ok(())
    }

    /// How its report gives the counts that it learns, if it does.
    pub(super) fn counting(&self) -> Option<Counting> {
        Some(Counting {
            row_len: self.row_len?,
            is_group: matches!(self.target, Target::Group(_)),
        })
    }

    /// Requires every rank's array on this `side` to have one shape, in the other processes too.
    pub(super) fn share_shape(&mut self, side: Side) -> PyResult<()> {
        let mut shapes = (self.parts.iter()).filter_map(|part| part.shapes[side as usize].as_ref());
        self.shape = shapes.next().cloned();
        match (
            shapes.find(|&shape| Some(shape) != self.shape.as_ref()),
            &self.shape,
        ) {
            (Some(other), Some(first)) => Err(InvalidError::new_err(format!(
                "`{}` has arrays of shape {first:?} and of shape {other:?}",
                side.name()
            ))),
            _ => Ok(()),
        }
    }

    /// Requires `out`, where there is one, to have the shape of `x`.
    pub(super) fn check_same_shapes(&self) -> PyResult<()> {
        self.check_shapes("they must be the same", |x, out| x == out)
    }

    /// Requires the array on the side of the `whole` to be the others joined or stacked along its
    /// first axis. A flat array fits any other.
    pub(super) fn check_rows(&self, whole: Side) -> PyResult<()> {
        let rule = "the smaller must be rows of the larger, unless one is flat";
        self.check_shapes(rule, |x, out| {
            let (whole, part) = match whole {
                Side::X => (x, out),
                Side::Out => (out, x),
            };
            whole.len().min(part.len()) < 2 || whole[1..] == *part || whole[1..] == part[1..]
        })
    }

    fn check_shapes(&self, rule: &str, fit: impl Fn(&[usize], &[usize]) -> bool) -> PyResult<()> {
        self.parts.iter().try_for_each(|part| match &part.shapes {
            [Some(x), Some(out)] if !fit(x, out) => Err(unlike(rule, x, out)),
            _ => Ok(()),
        })
    }

    /// Each rank's value of an argument. A group's call has a list of them.
    fn entries<'py>(&self, value: &Object<'py>) -> PyResult<SmallVec<[Object<'py>; 1]>> {
        let Target::Group(group) = self.target else {
            return Ok(smallvec![value.clone()]);
        };
        let list = match value.cast::<Sharded>() {
            Ok(sharded) => sharded.get().shards(value.py())?.into_any(),
            Err(_) => value.clone(),
        };
        let ranks = group.ranks().len();
        let is_list = list.is_instance_of::<PyList>() || list.is_instance_of::<PyTuple>();
        let entries: SmallVec<_> = match is_list {
            true => list.try_iter()?.collect::<PyResult<_>>()?,
            false => SmallVec::new(),
        };
        match entries.len() == ranks {
            true => Ok(entries),
            false => Err(InvalidError::new_err(format!(
                "a group's call takes a list with an entry for each of its {ranks} ranks in this process"
            ))),
        }
    }

    fn add(
        &mut self,
        local: usize,
        side: Side,
        object: &Object<'_>,
        access: Access,
    ) -> PyResult<()> {
        let (dtype, shape, operand) = match object.cast::<buffer::Buffer>() {
            Ok(own) => {
                let own = own.get();
                (
                    own.dtype,
                    smallvec![own.len()?],
                    Operand::Buffer(own.bytes()?.clone()),
                )
            }
            Err(_) => {
                let rank = &self.target.ranks()[local];
                let array = Array::borrow(object, Some(rank))?;
                let wanted = Use::new(&array, access != Access::Read, !array.suits(rank));
                if self.claims.are_in_the_way_of(&wanted) {
                    return Err(InvalidError::new_err(
                        "the array is in use by a pending call",
                    ));
                }
                if access != Access::Read {
                    array.check_writable()?;
                }
                (
                    array.dtype,
                    array.layout.shape.clone(),
                    Operand::Array(array, access),
                )
            }
        };
        let first = *self.dtype.get_or_insert(dtype);
        if dtype != first {
            let [first, dtype] = [first, dtype].map(dtype::name);
            let why = format!("an array is {dtype}, but the call's first is {first}");
            return Err(InvalidError::new_err(why));
        }
        let part = &mut self.parts[local];
        part.shapes[side as usize] = Some(shape);
        match side {
            Side::X => part.x.push(operand),
            Side::Out => part.out = Some(operand),
        }
        Ok(())
    }
}

fn unlike(rule: &str, x: &[usize], out: &[usize]) -> PyErr {
    InvalidError::new_err(format!(
        "`x` has shape {x:?} and `out` has shape {out:?}, but {rule}"
    ))
}

/// Puts the argument's `name` in front of what `read` raises. Ctrl-C passes as it is.
pub(crate) fn about<T>(
    name: &str,
    value: &Object<'_>,
    read: impl FnOnce() -> PyResult<T>,
) -> PyResult<T> {
    let py = value.py();
    read().map_err(|error| match error.is_instance_of::<PyException>(py) {
        true => InvalidError::new_err(format!("`{name}`: {}", error.value(py))),
        false => error,
    })
}
