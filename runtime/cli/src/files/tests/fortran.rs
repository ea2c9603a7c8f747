use std::io::{self, Cursor, Read, Seek, SeekFrom};

use crate::files::fortran::FortranArray;

const HEADER_BYTES: usize = 10;

struct CountingFile {
    bytes: Cursor<Vec<u8>>,
    reads: u64,
}

impl Read for CountingFile {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.reads += 1;
        self.bytes.read(out)
    }
}

impl Seek for CountingFile {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.bytes.seek(position)
    }
}

/// Reads the array in pieces that start at `firsts`, checks each, and returns the number of reads.
fn check(
    shape: &[u64],
    size: usize,
    window: u64,
    piece: usize,
    firsts: impl Iterator<Item = usize>,
) -> u64 {
    let count = shape.iter().product::<u64>() as usize;
    let element = |index: usize| (index as u64).to_le_bytes().into_iter().take(size);
    // Each element holds its own index in C order.
    let c_index = |mut position: usize| {
        shape.iter().fold(0, |index, &length| {
            let along_axis = position % length as usize;
            position /= length as usize;
            index * length as usize + along_axis
        })
    };
    let mut bytes = vec![0; HEADER_BYTES];
    bytes.extend((0..count).map(c_index).flat_map(element));
    let mut file = CountingFile {
        bytes: Cursor::new(bytes),
        reads: 0,
    };

    let mut array = FortranArray::new(HEADER_BYTES as u64, size, shape)
        .unwrap()
        .with_window(window);
    for first in firsts {
        let expected: Vec<_> = (first..count.min(first + piece))
            .flat_map(element)
            .collect();
        let mut found = vec![0xaa; expected.len()];
        array.read(&mut file, first as u64, &mut found).unwrap();
        assert!(
            found == expected,
            "{shape:?} of size {size}, window {window}: {piece} at {first}"
        );
    }
    file.reads
}

#[test]
fn any_range_comes_out_in_c_order_through_any_window() {
    for shape in [&[2, 3][..], &[7, 5], &[3, 4, 5], &[2, 1, 3, 2, 5]] {
        let count = shape.iter().product::<u64>() as usize;
        for size in [1, 2, 4, 8] {
            for window in [1, 2, 5, 11, 29, 1000] {
                for piece in [1, 4, 13, count] {
                    check(
                        shape,
                        size,
                        window,
                        piece,
                        (0..count).chain((0..count).rev()),
                    );
                }
            }
        }
    }
}

#[test]
fn large_arrays_take_few_reads_even_in_small_pieces() {
    const COUNT: usize = 600_000;
    for shape in [
        &[2, 300_000][..],
        &[300_000, 2],
        &[750, 800],
        &[3000, 200],
        &[3, 400, 500],
        &[80, 75, 100],
    ] {
        for piece in [1000, COUNT] {
            let reads = check(shape, 4, 100_000, piece, (0..COUNT).step_by(piece));
            assert!(reads < COUNT as u64 / 250, "{shape:?} took {reads} reads");
        }
    }
}
