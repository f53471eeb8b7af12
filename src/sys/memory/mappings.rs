//! The kernel's list of this process's mappings, a line at a time.

use core::ops::Range;

use super::own_file::OwnFile;
use crate::sys::Errno;
use crate::sys::pages::Span;

pub(crate) struct Mapping {
    pub span: Span,
    /// Whether the program can read it, and may have put data in it.
    pub may_have_data: bool,
    pub is_shared: bool,
}

pub(crate) struct Mappings {
    file: Option<OwnFile>,
    /// Whether the list says how much of each mapping is in use, which makes it slower to read.
    is_detailed: bool,
    /// Has room for any line.
    text: &'static mut [u8],
    unread: Range<usize>,
    offset: usize,
}

impl Mappings {
    pub fn new(text: &'static mut [u8]) -> Self {
        Self {
            file: None,
            is_detailed: false,
            text,
            unread: 0..0,
            offset: 0,
        }
    }

    /// Also starts the list again.
    pub fn open(&mut self, is_detailed: bool) -> Result<(), Errno> {
        let path = match is_detailed {
            true => c"/proc/thread-self/smaps",
            false => c"/proc/thread-self/maps",
        };
        self.close();
        self.rewind();
        (self.file, self.is_detailed) = (Some(OwnFile::open(path)?), is_detailed);
        Ok(())
    }

    pub fn close(&mut self) {
        self.file = None;
    }

    pub fn is_open(&self) -> bool {
        self.file.as_ref().is_some_and(OwnFile::is_valid)
    }

    pub fn rewind(&mut self) {
        (self.unread, self.offset) = (0..0, 0);
    }

    /// How much of the list has been read.
    pub fn offset(&self) -> usize {
        self.offset - self.unread.len()
    }

    /// Mappings come in the order of their addresses.
    pub fn next(&mut self) -> Result<Option<Mapping>, Errno> {
        while let Some(line) = self.line()? {
            if let Some(mut mapping) = parse(line) {
                if self.is_detailed {
                    mapping.may_have_data &= self.has_pages(mapping.is_shared)?;
                }
                return Ok(Some(mapping));
            }
        }
        // Every process has a stack, so an empty list has been masked by a sandbox.
        (self.offset > 0)
            .then_some(None)
            .ok_or(Errno(libc::ENODATA))
    }

    /// Reads a mapping's details, as far as the last that counts pages.
    fn has_pages(&mut self, is_shared: bool) -> Result<bool, Errno> {
        let resident: &[u8] = if is_shared { b"Rss:" } else { b"Anonymous:" };
        let mut has_pages = false;
        while let Some(line) = self.line()? {
            let is_last = line.starts_with(b"Swap:");
            has_pages |= (is_last || line.starts_with(resident)) && !line.ends_with(b" 0 kB");
            if is_last {
                return Ok(has_pages);
            }
        }
        // The details are not as Linux writes them.
        Err(Errno(libc::ENODATA))
    }

    fn line(&mut self) -> Result<Option<&[u8]>, Errno> {
        loop {
            let Range { start, end } = self.unread;
            if let Some(len) = self.text[start..end].iter().position(|&it| it == b'\n') {
                self.unread.start += len + 1;
                return Ok(Some(&self.text[start..start + len]));
            }
            self.text.copy_within(start..end, 0);
            self.unread = 0..end - start;
            let file = self.file.as_ref().ok_or(Errno(libc::EBADF))?.descriptor;
            match file.read_at(self.offset, &mut self.text[end - start..])? {
                0 => return Ok(None),
                read => (self.offset, self.unread.end) = (self.offset + read, end - start + read),
            }
        }
    }
}

/// `None` for a line of details.
fn parse(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.split(|&byte| byte == b' ');
    let mut bounds = fields.next()?.split(|&byte| byte == b'-');
    let mut address = || usize::from_str_radix(str::from_utf8(bounds.next()?).ok()?, 16).ok();
    let span = Span::between(address()?, address()?);
    let (access, has_file) = (fields.next()?, fields.nth(2)? != b"0");
    let is_code = has_file && access.starts_with(b"r-x");
    Some(Mapping {
        span,
        may_have_data: access.starts_with(b"r") && !is_code,
        is_shared: access.ends_with(b"s"),
    })
}
