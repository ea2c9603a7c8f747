//! What each collective means, as flows.

use smallvec::SmallVec;

use crate::{Call, Collective, DType, Endpoint, Flow, Request};

/// Where one rank's call keeps its data.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ports {
    /// The start of what it reads.
    pub input: Option<Endpoint>,
    /// The start of what it writes.
    pub output: Option<Endpoint>,
}

/// The flows of `calls`, which agree, with one entry of `ports` for each. Empty flows are left out.
///
/// With a [wire](crate::Request::wire), they are those of the same calls on buffers of its type.
pub fn flows(calls: &[&Call], ports: &[Ports]) -> Vec<Flow> {
    let element_bytes = calls[0].wire.or(calls[0].dtype).map_or(0, DType::bytes);
    let narrowed = |at: Endpoint| Endpoint {
        offset_bytes: at.offset_bytes / Request::widening(calls[0].wire),
        ..at
    };
    let ports = SmallVec::<[_; 8]>::from_iter(ports.iter().map(|port| Ports {
        input: port.input.map(narrowed),
        output: port.output.map(narrowed),
    }));
    let ports = &ports[..];
    let inputs = || ports.iter().filter_map(|port| port.input);
    let outputs = || ports.iter().filter_map(|port| port.output);
    let mut flows = Vec::new();
    let mut add = |sources, destinations, elements: u64| {
        if elements > 0 {
            flows.push(Flow {
                sources,
                destinations,
                bytes: elements * element_bytes,
            });
        }
    };
    let skip = |elements: u64| move |at: Endpoint| at.advanced(elements * element_bytes);
    let mut before = 0;
    match calls[0].collective {
        Collective::AllReduce
        | Collective::Reduce
        | Collective::Broadcast
        | Collective::Transfer => {
            let elements = calls.iter().find_map(|call| call.input).unwrap_or(0);
            add(inputs().collect(), outputs().collect(), elements);
        }
        Collective::AllGather | Collective::Gather => {
            for (call, port) in calls.iter().zip(ports) {
                let elements = call.input.unwrap_or(0);
                let destinations = outputs().map(skip(before)).collect();
                add(port.input.into_iter().collect(), destinations, elements);
                before += elements;
            }
        }
        Collective::ReduceScatter | Collective::Scatter => {
            for (call, port) in calls.iter().zip(ports) {
                let elements = call.output.unwrap_or(0);
                let sources = inputs().map(skip(before)).collect();
                add(sources, port.output.into_iter().collect(), elements);
                before += elements;
            }
        }
        Collective::AllToAll => {
            let mut received = vec![0; calls.len()];
            for (call, port) in calls.iter().zip(ports) {
                let send = call.detail.sends().expect("an all-to-all has counts");
                let mut sent = 0;
                for ((&elements, peer), received) in send.iter().zip(ports).zip(&mut received) {
                    let source = port.input.map(skip(sent)).into_iter().collect();
                    let destination = peer.output.map(skip(*received)).into_iter().collect();
                    add(source, destination, elements);
                    sent += elements;
                    *received += elements;
                }
            }
        }
        Collective::Barrier | Collective::Split | Collective::Sharded => {}
    }
    flows
}

/// `len` cut into `parts` as evenly as it can be, the longer ones first.
pub fn even_split(len: usize, parts: usize) -> Vec<usize> {
    (0..parts)
        .map(|part| len / parts + usize::from(part < len % parts))
        .collect()
}
