//! An executable or a library that a process has mapped: how to unwind through its code, and what that is called.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use framehop::{ExplicitModuleSectionInfo, Module};
use object::{Object, ObjectSection, ObjectSegment};
use proc_maps::MapRange;
use rankwise_proto::messages::stack::Frame;
use rustix::process::Pid;

pub(super) struct Image {
    name: String,
    sections: ExplicitModuleSectionInfo<Rc<[u8]>>,
    /// Where each lies in the file, and its address there.
    segments: Vec<(Range<u64>, u64)>,
    symbols: Option<addr2line::Loader>,
}

impl Image {
    fn parse(name: &Path, bytes: &[u8], symbols: Option<addr2line::Loader>) -> Option<Self> {
        let file = object::File::parse(bytes).ok()?;
        let range = |name| {
            file.section_by_name(name).map(|section| section.address()..section.address() + section.size())
        };
        let data = |name| Some(Rc::from(file.section_by_name(name)?.data().ok()?));
        let sections = ExplicitModuleSectionInfo {
            text_svma: range(".text"),
            got_svma: range(".got"),
            eh_frame_svma: range(".eh_frame"),
            eh_frame: data(".eh_frame"),
            eh_frame_hdr_svma: range(".eh_frame_hdr"),
            eh_frame_hdr: data(".eh_frame_hdr"),
            ..ExplicitModuleSectionInfo::default()
        };
        let segments = file.segments().map(|segment| {
            let (start, len) = segment.file_range();
            (start..start + len, segment.address())
        });
        let name = name.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Some(Self { name, sections, segments: segments.collect(), symbols })
    }

    fn load(pid: Pid, memory: &File, mapping: &MapRange, name: &Path) -> Option<Self> {
        if name == Path::new("[vdso]") {
            let mut bytes = vec![0; mapping.size()];
            memory.read_exact_at(&mut bytes, mapping.start() as u64).ok()?;
            return Self::parse(name, &bytes, None);
        }
        // The executable may have been rebuilt since.
        let executable = PathBuf::from(format!("/proc/{pid}/exe"));
        let path = if fs::read_link(&executable).is_ok_and(|target| target == name) {
            executable
        } else {
            name.to_owned()
        };
        // SAFETY: a running process has its code from this file, so whoever changes it breaks that process too.
        let bytes = unsafe { memmap2::Mmap::map(&File::open(&path).ok()?) }.ok()?;
        Self::parse(name, &bytes, addr2line::Loader::new(path).ok())
    }

    /// What the file calls `address`, which lies in `mapping`.
    pub fn own_address(&self, mapping: &MapRange, address: u64) -> Option<u64> {
        let offset = address - mapping.start() as u64 + mapping.offset as u64;
        let (in_file, start) = self.segments.iter().find(|(in_file, _)| in_file.contains(&offset))?;
        Some(start + (offset - in_file.start))
    }

    /// `shift` is what the process adds to the file's addresses.
    pub fn module(&self, mapping: &MapRange, shift: u64) -> Module<Rc<[u8]>> {
        let start = mapping.start() as u64;
        Module::new(self.name.clone(), start..start + mapping.size() as u64, shift, self.sections.clone())
    }

    /// The functions that are inlined at one of the file's addresses, and last the one that has it.
    pub fn frames(&self, address: u64) -> Vec<Frame> {
        let mut frames = Vec::new();
        let mut inlined = self.symbols.as_ref().and_then(|symbols| symbols.find_frames(address).ok());
        while let Some(frame) = inlined.as_mut().and_then(|inlined| inlined.next().ok()?) {
            let function = frame.function.and_then(|name| Some(name.demangle().ok()?.into_owned()));
            let source =
                frame.location.and_then(|place| Some((place.file?.to_owned(), place.line.unwrap_or(0))));
            frames.push(Frame { function: function.unwrap_or_default(), source });
        }
        // Line tables alone have only the last part of a name.
        let outer = frames.pop();
        let symbol = self.symbols.as_ref().and_then(|symbols| symbols.find_symbol(address));
        let function = symbol.map(|symbol| addr2line::demangle_auto(symbol.into(), None).into_owned());
        let function = function.unwrap_or_else(|| format!("{}+{address:#x}", self.name));
        frames.push(Frame { function, source: outer.and_then(|outer| outer.source) });
        frames
    }
}

/// By the file's name and inode.
#[derive(Default)]
pub(super) struct Images(HashMap<(PathBuf, usize), Option<Rc<Image>>>);

impl Images {
    pub fn of(&mut self, pid: Pid, memory: &File, mapping: &MapRange) -> Option<Rc<Image>> {
        let name = mapping.filename()?;
        let load = || Image::load(pid, memory, mapping, name).map(Rc::new);
        self.0.entry((name.to_owned(), mapping.inode)).or_insert_with(load).clone()
    }
}
