//! Copying part of an open log to another folder, where it opens as a log of its own.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;

use foreshore_model::Result;

use super::dir::NativeDir;
use super::reader::{Segment, failed};
use super::record::Address;
use super::recovery::SyncMark;

/// Whether a file of this name is part of a log.
pub fn is_log_file(name: &str) -> bool {
    name == SyncMark::NAME || Segment::parse_name(name).is_some()
}

/// Puts in `into` the segments of `dir` that hold `span`, cut off at its end. All but the last are
/// hard links. Nothing is synced. Meanwhile, none of `span` may be removed or truncated.
pub fn checkpoint(dir: &Path, span: Range<Address>, into: &Path) -> Result<()> {
    let names = NativeDir::open(dir)?.list().map_err(|it| failed("list", dir.display(), &it))?;
    let mut segments = Vec::from_iter(names.iter().filter_map(|name| Segment::parse_name(name)));
    segments.retain(|(start, _)| *start < span.end);
    segments.sort_unstable();
    let first = segments.partition_point(|(start, _)| *start <= span.start).saturating_sub(1);
    let Some((&(start, salt), closed)) = segments[first..].split_last() else { return Ok(()) };
    let mark = SyncMark::open(&*NativeDir::open(into)?)?;
    let copy = || {
        for name in closed.iter().map(|&(start, salt)| Segment::name(start, salt)) {
            fs::hard_link(dir.join(&name), into.join(&name))?;
        }
        let name = Segment::name(start, salt);
        let mut last = File::open(dir.join(&name))?.take(span.end - start);
        io::copy(&mut last, &mut File::create_new(into.join(&name))?)?;
        mark.write(span.end)
    };
    copy().map_err(|cause| failed("take a checkpoint of", dir.display(), &cause))
}
