//! The public choices, with the spellings of the command line. The planner has its own types, so
//! that it can change without breaking a program.

use std::fmt;
use std::str::FromStr;

use allfold_plan as plan;

use crate::Error;

macro_rules! choice {
    ($(#[$meta:meta])* $name:ident, $what:literal {
        $($(#[$variant_meta:meta])* $variant:ident = $text:literal,)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_meta])* $variant,)*
        }

        impl $name {
            pub(crate) fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                match text {
                    $($text => Ok(Self::$variant),)*
                    _ => Err(Error::config(format_args!(
                        "{text:?} is no {}; choose from {}", $what, [$($text),*].join(", ")
                    ))),
                }
            }
        }
    };
}

choice! {
    /// How the ranks' values combine. Every result has the same bits on every device.
    Op, "operation" {
        /// The sum. Integers wrap.
        Sum = "sum",
        /// The product. Integers wrap.
        Prod = "prod",
        /// The least value. NaN propagates, and -0 is below +0.
        Min = "min",
        /// The greatest value. NaN propagates, and +0 is above -0.
        Max = "max",
        /// The sum divided by the number of ranks. For floats it is correctly rounded. For integers
        /// the sum is exact, and the quotient is truncated toward zero. The average is right even
        /// if the sum would overflow the type.
        Avg = "avg",
        /// Bitwise and, of integers.
        And = "and",
        /// Bitwise or, of integers.
        Or = "or",
        /// Bitwise exclusive or, of integers.
        Xor = "xor",
    }
}

choice! {
    /// How two ranks share memory.
    #[derive(Default)]
    Link, "link" {
        /// Each pair of ranks uses the best link that it has.
        #[default]
        Auto = "auto",
        /// One CUDA device's memory, read directly by another.
        Peer = "peer",
        /// Device memory that one rank exports and another imports. It joins Vulkan ranks on the
        /// same card, and CUDA ranks on that card too.
        OpaqueFd = "opaque-fd",
        /// Pages of host memory that both devices import. They may be of different vendors.
        HostImport = "host-import",
        /// Mapped staging buffers and a copy by the host. It works wherever wgpu does.
        Staged = "staged",
        /// MPI's messages between two machines, through host memory. Asking for it is an error.
        Mpi = "mpi",
        /// Likewise, those of your own [`Transport`](crate::Transport).
        Transport = "transport",
    }
}

choice! {
    /// Where arithmetic runs. The result is the same.
    #[derive(Default)]
    Engine, "engine" {
        /// Whichever the cost model expects to be faster.
        #[default]
        Auto = "auto",
        /// In GPU kernels. What a device can't compute exactly still runs on the CPU.
        Device = "device",
        /// On the CPU's SIMD units, with several threads.
        Host = "host",
    }
}

choice! {
    /// How the work of a reduction is shared between the ranks. All but [`Algorithm::Ring`] give
    /// the same result.
    #[derive(Default)]
    Algorithm, "algorithm" {
        /// Whichever the cost model expects to be fastest. It is never the ring.
        #[default]
        Auto = "auto",
        /// Every rank fetches all inputs and computes the whole result. This suits small messages.
        OneShot = "one-shot",
        /// Each rank computes a share of the result, and hands it to the others.
        TwoShot = "two-shot",
        /// The CPU computes each chunk of the result once, for all ranks. Under [`Engine::Device`],
        /// one device does that.
        Hub = "hub",
        /// Each rank combines its values with a partial result and passes that to the next rank.
        /// Floats are thus combined in another order than by the other algorithms, and may round
        /// differently. The result is still the same on all ranks and in every run.
        Ring = "ring",
    }
}

choice! {
    /// How allfold treats the memory of GPU ranks.
    #[derive(Default)]
    Memory, "kind of memory" {
        /// Where a GPU shares the host's memory, the CPU works on allfold's buffers directly, with
        /// no copy. The exception is AMD's GPUs on Linux, where buffers that the CPU can reach
        /// would slow every submit.
        #[default]
        Auto = "auto",
        /// Ranks behave as separate cards, so the CPU never touches a rank's buffers directly: all
        /// access goes through that rank's device. Use this to run the code for discrete GPUs on a
        /// software adapter.
        Discrete = "discrete",
    }
}

choice! {
    /// A narrower type for f32 data to travel in. See [`Start::wire`](crate::Start::wire).
    Wire, "wire" {
        /// It has the range of f32, and 8 bits of precision.
        Bf16 = "bf16",
        /// It has 11 bits of precision, and overflows beyond 65,504.
        F16 = "f16",
    }
}

impl Wire {
    pub(crate) fn planned(self) -> plan::DType {
        match self {
            Self::Bf16 => plan::DType::Bf16,
            Self::F16 => plan::DType::F16,
        }
    }
}

impl Op {
    pub(crate) fn planned(self) -> plan::Op {
        match self {
            Self::Sum => plan::Op::Sum,
            Self::Prod => plan::Op::Prod,
            Self::Min => plan::Op::Min,
            Self::Max => plan::Op::Max,
            Self::Avg => plan::Op::Avg,
            Self::And => plan::Op::And,
            Self::Or => plan::Op::Or,
            Self::Xor => plan::Op::Xor,
        }
    }
}

impl Link {
    pub(crate) fn from_plan(link: plan::Link) -> Self {
        match link {
            plan::Link::Peer => Self::Peer,
            plan::Link::OpaqueFd => Self::OpaqueFd,
            plan::Link::HostImport => Self::HostImport,
            plan::Link::Staged => Self::Staged,
            plan::Link::Mpi => Self::Mpi,
            plan::Link::Transport => Self::Transport,
        }
    }
}

impl Engine {
    pub(crate) fn planned(self) -> Option<plan::Engine> {
        match self {
            Self::Auto => None,
            Self::Device => Some(plan::Engine::Device),
            Self::Host => Some(plan::Engine::Host),
        }
    }
}

impl Algorithm {
    const PLANNED: [(Self, plan::Algorithm); 4] = [
        (Self::OneShot, plan::Algorithm::OneShot),
        (Self::TwoShot, plan::Algorithm::TwoShot),
        (Self::Hub, plan::Algorithm::Hub),
        (Self::Ring, plan::Algorithm::Ring),
    ];

    pub(crate) fn planned(self) -> Option<plan::Algorithm> {
        let pair = Self::PLANNED.iter().find(|pair| pair.0 == self);
        pair.map(|pair| pair.1)
    }

    pub(crate) fn from_plan(algorithm: plan::Algorithm) -> Self {
        let pair = Self::PLANNED.iter().find(|pair| pair.1 == algorithm);
        pair.map_or(Self::Auto, |pair| pair.0)
    }
}
