//! The profile, kept in memory as a finished file in pprof's format, `profile.proto`.
//!
//! Protocol buffers let a message's fields come in any order, so the file grows only at its end.
//! They also let a number take more bytes than it needs, so each counter fills one aligned word
//! and changes in place. Whoever copies the published length, at any moment, has a valid file.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sampler::Weight;
use crate::sys::file;
use crate::sys::pages::Span;

// The fields of `Profile`. Those of the messages within it are named where they are written.
const SAMPLE_TYPE: u8 = 1;
const SAMPLE: u8 = 2;
const MAPPING: u8 = 3;
const LOCATION: u8 = 4;
const FUNCTION: u8 = 5;
const STRING: u8 = 6;
const DROP_FRAMES: u8 = 7;
const KEEP_FRAMES: u8 = 8;
const PERIOD_TYPE: u8 = 11;
const PERIOD: u8 = 12;

/// The names that Go gives a heap profile's counters, which every viewer knows.
const COUNTERS: [[&str; 2]; 4] = [
    ["alloc_objects", "count"],
    ["alloc_space", "bytes"],
    ["inuse_objects", "count"],
    ["inuse_space", "bytes"],
];
/// The allocator's own functions, for a viewer to leave out where they are linked into the program.
const OWN_FRAMES: &str =
    "<?guarder::[^<]*(alloc|resize|operators|profile).*|(__rustc.*::)?__rust_(re)?alloc.*";

const LONGEST_STRING: usize = libc::PATH_MAX as usize;
/// More than a mapping with its strings takes, which is the longest addition.
const RESERVE: usize = 3 * LONGEST_STRING;
/// The high bit of each byte of a number says that another follows.
const MORE: u8 = 0x80;

/// The index of the first of a stack's four words.
#[derive(Clone, Copy)]
pub(super) struct Counters(pub u32);

pub(super) struct Record {
    /// The published length, and then the file.
    words: &'static [AtomicU64],
    /// In bytes, from the start of the words.
    end: usize,
    strings: usize,
    last_id: u32,
    program: usize,
    dropped: Counters,
}

/// The file as it is now.
pub(super) fn bytes(words: &[AtomicU64]) -> impl Iterator<Item = u8> {
    let len = words[0].load(Acquire) as usize;
    let file = words[1..].iter();
    file.flat_map(|word| word.load(Relaxed).to_le_bytes())
        .take(len)
}

impl Record {
    /// The words are zero.
    pub fn new(words: &'static [AtomicU64], interval: u32) -> Self {
        let mut record = Self {
            words,
            end: size_of::<u64>(),
            strings: 0,
            last_id: 0,
            program: 0,
            dropped: Counters(0),
        };
        record.begin(interval);
        record
    }

    fn begin(&mut self, interval: u32) {
        self.string(b"");
        let types = COUNTERS.map(|names| (SAMPLE_TYPE, names));
        for (field, names) in types.into_iter().chain([(PERIOD_TYPE, ["space", "bytes"])]) {
            let name_and_unit = names.map(|name| self.string(name.as_bytes()));
            self.message(field, &name_and_unit);
        }
        self.number(PERIOD, interval as usize);
        let own_frames = self.string(OWN_FRAMES.as_bytes());
        self.number(DROP_FRAMES, own_frames);
        // Now, since a program may later forbid itself the system call.
        let mut path = [0; LONGEST_STRING];
        let path = file::read_link(c"/proc/self/exe", &mut path);
        self.program = self.string(path.unwrap_or_default());

        // A function and a location, both of this id, for a stack that shows what had no room.
        let (id, name) = (self.new_id() as usize, self.string(b"[dropped samples]"));
        self.message(FUNCTION, &[id, name]);
        self.nested(LOCATION, |location| {
            const LINE: u8 = 4;
            location.number(1, id);
            location.message(LINE, &[id]);
        });
        self.dropped = self.add_stack(&[id]);
    }

    /// Whether any one `add_` call may be made.
    pub fn has_room(&self) -> bool {
        self.end + RESERVE <= size_of_val(self.words)
    }

    pub fn dropped(&self) -> Counters {
        self.dropped
    }

    /// Describes code that lies at `offset` in a file, or in the program's. Returns its id.
    pub fn add_mapping(
        &mut self,
        (code, offset): (Span, usize),
        path: Option<&[u8]>,
        build_id: &[u8],
    ) -> u32 {
        let path = path.map_or(self.program, |path| self.string(path));
        let nibbles = build_id.iter().flat_map(|byte| [byte >> 4, byte & 15]);
        let build_id = self.string(nibbles.map(|it| &b"0123456789abcdef"[usize::from(it)]));
        let id = self.new_id();
        let fields = [id as usize, code.start, code.end(), offset, path, build_id];
        self.message(MAPPING, &fields);
        id
    }

    /// A `mapping` of zero is none. Returns the location's id.
    pub fn add_location(&mut self, mapping: u32, address: usize) -> u32 {
        let id = self.new_id();
        self.message(LOCATION, &[id as usize, mapping as usize, address]);
        id
    }

    /// Takes the ids of a stack's locations, innermost first, and publishes all that was added.
    pub fn add_stack(&mut self, locations: &[usize]) -> Counters {
        const LOCATIONS: u8 = 1;
        const VALUES: u8 = 2;
        /// Two tags and two lengths come before the first counter.
        const HEAD: usize = 6;
        // A field that only restates its default, at a length that aligns the counters.
        self.byte(KEEP_FRAMES << 3);
        while !(self.end + 1 + HEAD).is_multiple_of(size_of::<u64>()) {
            self.byte(MORE);
        }
        self.byte(0);
        let first = (self.end + HEAD) / size_of::<u64>();
        self.nested(SAMPLE, |sample| {
            sample.nested(VALUES, |values| {
                let words = &values.words[first..][..COUNTERS.len()];
                words.iter().for_each(|word| word.store(widen(0), Relaxed));
                values.end += size_of_val(words);
            });
            sample.nested(LOCATIONS, |ids| {
                locations.iter().for_each(|&id| ids.varint(id))
            });
        });
        self.words[0].store((self.end - size_of::<u64>()) as u64, Release);
        Counters(first as u32)
    }

    pub fn add_allocated(&mut self, counters: Counters, weight: Weight) {
        self.add(counters.0 as usize, weight, 1);
    }

    pub fn add_live(&mut self, counters: Counters, weight: Weight, sign: i64) {
        self.add(counters.0 as usize + 2, weight, sign);
    }

    fn add(&mut self, first: usize, weight: Weight, sign: i64) {
        const MOST: u64 = (1 << 56) - 1;
        let changes = [weight.blocks, weight.bytes].map(|amount| sign * amount as i64);
        for (word, change) in self.words[first..].iter().zip(changes) {
            let sum = narrow(word.load(Relaxed)).saturating_add_signed(change);
            word.store(widen(sum.min(MOST)), Relaxed);
        }
    }

    fn new_id(&mut self) -> u32 {
        self.last_id += 1;
        self.last_id
    }

    /// Returns its index in the table of strings.
    fn string<'a>(&mut self, text: impl IntoIterator<Item = &'a u8>) -> usize {
        self.nested(STRING, |string| {
            let bytes = text.into_iter().take(LONGEST_STRING);
            bytes.for_each(|&byte| string.byte(byte));
        });
        self.strings += 1;
        self.strings - 1
    }

    /// A message whose fields, from the first, are these numbers.
    fn message(&mut self, field: u8, numbers: &[usize]) {
        self.nested(field, |message| {
            (numbers.iter().zip(1..)).for_each(|(&number, field)| message.number(field, number));
        });
    }

    /// A field that begins with its length, for which two bytes are left.
    fn nested(&mut self, field: u8, contents: impl FnOnce(&mut Self)) {
        const HAS_LENGTH: u8 = 2;
        self.byte(field << 3 | HAS_LENGTH);
        self.end += 2;
        let start = self.end;
        contents(self);
        let len = self.end - start;
        self.put(start - 2, len as u8 | MORE);
        self.put(start - 1, (len >> 7) as u8);
    }

    fn number(&mut self, field: u8, number: usize) {
        self.byte(field << 3);
        self.varint(number);
    }

    fn varint(&mut self, mut number: usize) {
        while number >= MORE.into() {
            self.byte(number as u8 | MORE);
            number >>= 7;
        }
        self.byte(number as u8);
    }

    fn byte(&mut self, byte: u8) {
        self.put(self.end, byte);
        self.end += 1;
    }

    /// The place is still zero.
    fn put(&self, place: usize, byte: u8) {
        let (word, bits) = (&self.words[place / 8], u64::from(byte) << (place % 8 * 8));
        word.store(word.load(Relaxed) | bits, Relaxed);
    }
}

/// A number of 56 bits, in eight bytes of seven.
fn widen(number: u64) -> u64 {
    let more = u64::from_le_bytes([MORE; 8]) >> 8;
    (0..8).fold(more, |word, byte| {
        word | (number >> (7 * byte) & 0x7f) << (8 * byte)
    })
}

fn narrow(word: u64) -> u64 {
    (0..8).fold(0, |number, byte| {
        number | (word >> (8 * byte) & 0x7f) << (7 * byte)
    })
}
