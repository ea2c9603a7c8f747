//! Tests of the crate from the outside: events or JSON go in, and figures come out.

mod real;
