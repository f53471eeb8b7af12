//! A heap with its modes: chosen once, and asked in turn for each call.

use core::ptr::NonNull;

use crate::diagnose::{self, Journal, Stats, census};
use crate::heap::crypto::Random;
use crate::heap::fast::{self, Reach};
use crate::heap::slot::Witness;
use crate::heap::space::{Arena, Shield};
use crate::heap::{Cache, Expected, Heap, Request, Seams};
use crate::modes::leaks::{self, Suppressions};
use crate::modes::profile::Profiler;
use crate::modes::server::Server;
use crate::modes::sites::{self, Classifier};
use crate::modes::sweep::Sweeper;
use crate::modes::tagging::{Tagger, Unchecked};
use crate::modes::{pkey, sample};
use crate::settings::{Metadata, Options, Sites, Tagging, Wipe};
use crate::sys::RawLock;
use crate::sys::pages::Span;
use crate::sys::pkey::{self as keys, Key};

pub(crate) type Unlocked = (keys::Unlocked, Option<Unchecked>);

/// Never changes once it is made.
#[repr(C)]
pub(crate) struct Runtime {
    pub heap: Heap,
    pub pkey: Key,
    pub journal: &'static Journal,
    pub sites: Option<Classifier>,
    pub server: Option<&'static Server>,
    pub sweeper: Option<&'static Sweeper>,
    pub suppressions: Option<Suppressions>,
    pub tagger: Option<Tagger>,
    pub profiler: Option<Profiler>,
    /// Whether a mode records the stacks of some calls.
    pub takes_stacks: bool,
}

impl Runtime {
    /// `None` if there is no memory for it. `start_server` comes next.
    pub fn new(options: &Options, seed: [u8; 32]) -> Option<Self> {
        let mut random = Random::new(seed);
        let shield = (options.metadata == Metadata::Pkey).then(pkey::allocate);
        let pkey = shield.copied().unwrap_or(Key::NONE);
        let _unlocked = pkey.unlock();
        let arena = Arena::new(random.split(), shield.map(|key| key as &dyn Shield));
        let runtime = arena.and_then(|arena| Self::build(*options, pkey, arena, random));
        if runtime.is_none() {
            // SAFETY: nothing refers to the arena, and only its pages had the key.
            unsafe {
                arena.inspect(|&arena| Arena::destroy(arena));
                pkey.free();
            }
        }
        runtime
    }

    fn build(
        mut options: Options,
        pkey: Key,
        arena: &'static Arena,
        mut random: Random,
    ) -> Option<Self> {
        let (mut seams, mut server, mut sweeper, mut classifier) =
            (Seams::default(), None, None, None);
        if options.metadata == Metadata::Server {
            seams.auditor =
                Some(*server.insert(Server::new(arena, random.bytes(), &mut seams.rules)?));
        }
        if options.sweep {
            seams.gate = Some(*sweeper.insert(Sweeper::new(arena, &mut seams.rules)?));
            // Pointers left in freed blocks would hold each other back for ever.
            options.wipe = Wipe::All;
        }
        if options.sites != Sites::Off {
            sites::adjust(&mut seams.rules, options.sites);
            classifier = Some(Classifier::new(
                options.sites,
                [random.word(), random.word()],
                arena,
            )?);
        }
        let suppressions = leaks::prepare(&mut options);
        if options.sample != 0 {
            sample::adjust(&mut seams.rules, options.sample);
        }
        let tagger = (options.tagging != Tagging::Off).then(|| {
            Tagger::new(options.tagging, &mut seams.rules)
                .unwrap_or_else(|reason| diagnose::stop(format_args!("tagging: {reason}")))
        });
        let profile = (options.profile_interval()).map(|interval| (interval, random.split()));
        let heap = Heap::new(&options, arena, seams, random)?;
        let journal = arena.keep(Journal::default())?;
        // Last, since nothing would unmap its tables if a later step failed.
        let profiler = match profile {
            Some((interval, random)) => Some(Profiler::new(interval, arena, random)?),
            None => None,
        };
        Some(Self {
            heap,
            pkey,
            journal,
            takes_stacks: options.sample != 0 || profiler.is_some(),
            profiler,
            sites: classifier,
            server,
            sweeper,
            suppressions,
            tagger,
        })
    }

    /// Gives a new heap or a forked child its own server, if it is to have one.
    ///
    /// # Safety
    /// No other thread uses the heap.
    pub unsafe fn start_server(&self) {
        let _unlocked = self.unlock();
        // SAFETY: the caller's promise.
        self.server
            .inspect(|server| unsafe { server.start(&self.heap) });
    }

    /// Unmaps the bags and the metadata.
    ///
    /// # Safety
    /// Nothing of the heap is used again.
    pub unsafe fn destroy(&self) {
        let unlocked = self.unlock();
        // SAFETY: the caller's promise.
        unsafe {
            self.server.inspect(|server| server.stop());
            self.sweeper.inspect(|sweeper| sweeper.stop());
            self.profiler.as_ref().inspect(|it| it.destroy());
            self.heap.unmap_bags();
            Arena::destroy(self.heap.arena);
            drop(unlocked);
            self.pkey.free();
        }
    }

    /// Lets this thread reach the metadata, which a cache and a lock are part of, and any block by
    /// its untagged address. Every method below needs that.
    #[inline(always)]
    pub fn unlock(&self) -> Unlocked {
        (
            self.pkey.unlock(),
            self.tagger.as_ref().map(Tagger::suspend),
        )
    }

    /// Whether a call can do without `unlock`, and take a pointer for an address.
    pub fn is_always_unlocked(&self) -> bool {
        self.pkey == Key::NONE && self.tagger.is_none()
    }

    /// Every lock, in the order in which they are taken.
    pub fn locks(&self) -> impl Iterator<Item = &RawLock> {
        let sweepers = self.sweeper.into_iter().flat_map(Sweeper::locks);
        [self.heap.common.raw()]
            .into_iter()
            .chain(sweepers)
            .chain(self.heap.locks())
            .chain(self.server.into_iter().flat_map(Server::locks))
            .chain(self.profiler.as_ref().map(Profiler::raw_lock))
    }

    /// `None` when memory is exhausted.
    #[inline(always)]
    pub fn allocate(&self, cache: &mut Cache, request: Request) -> Option<NonNull<u8>> {
        let quick = match self.server {
            None => self.try_allocate(cache, request, &()),
            Some(server) => self.try_allocate(cache, request, server),
        };
        let block = quick.or_else(|| self.allocate_generally(cache, request));
        match &self.tagger {
            None => block,
            // SAFETY: the block is new.
            Some(tagger) => unsafe { tagger.adopt((&self.heap, cache), block?, request) },
        }
    }

    #[inline(never)]
    fn try_allocate(
        &self,
        cache: &mut Cache,
        request: Request,
        witness: &impl Witness,
    ) -> Option<NonNull<u8>> {
        // SAFETY: this reach needs nothing of the heap.
        unsafe { fast::allocate((&self.heap, cache), Reach::Any, request, witness) }
    }

    #[inline(never)]
    pub fn allocate_generally(&self, cache: &mut Cache, request: Request) -> Option<NonNull<u8>> {
        let purpose = sample::purpose(&self.heap, cache, request);
        self.with_chores(cache, request, |cache| {
            self.heap.allocate(cache, request, purpose)
        })
    }

    /// # Safety
    /// If `pointer` is a live block, the caller gives it up.
    #[inline(always)]
    pub unsafe fn free(&self, cache: &mut Cache, pointer: usize, expected: Expected) {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.tagger {
                None => self.free_untagged(cache, pointer, expected),
                Some(tagger) => tagger.free((&self.heap, cache), pointer, |cache, address| {
                    self.free_untagged(cache, address, expected)
                }),
            }
        }
    }

    #[inline(always)]
    unsafe fn free_untagged(&self, cache: &mut Cache, address: usize, expected: Expected) {
        // SAFETY: the caller's promise.
        unsafe {
            let quick = match self.server {
                None => self.try_free(cache, address, expected, &()),
                Some(server) => self.try_free(cache, address, expected, server),
            };
            quick.unwrap_or_else(|| self.free_generally(cache, address, expected));
        }
    }

    #[inline(never)]
    unsafe fn try_free(
        &self,
        cache: &mut Cache,
        address: usize,
        expected: Expected,
        witness: &impl Witness,
    ) -> Option<()> {
        // SAFETY: the caller's promise.
        unsafe {
            fast::free(
                (&self.heap, cache),
                Reach::Any,
                (address, expected),
                witness,
            )
        }
    }

    #[inline(never)]
    unsafe fn free_generally(&self, cache: &mut Cache, address: usize, expected: Expected) {
        // SAFETY: the caller's promise.
        unsafe { self.heap.free(cache, address, expected) };
        self.do_chores(cache);
    }

    /// `request` has the block's alignment, or less. On `None` the block is as it was.
    ///
    /// # Safety
    /// If `pointer` is a live block and this succeeds, the caller gives it up.
    #[inline(always)]
    pub unsafe fn resize(
        &self,
        cache: &mut Cache,
        pointer: usize,
        expected: Expected,
        request: Request,
    ) -> Option<NonNull<u8>> {
        // SAFETY: the caller's promise.
        unsafe {
            let Some(tagger) = &self.tagger else {
                return self.resize_untagged(cache, pointer, expected, request);
            };
            let resize = |cache: &mut _, at| self.resize_untagged(cache, at, expected, request);
            tagger.resize((&self.heap, cache), (pointer, expected), request, resize)
        }
    }

    #[inline(always)]
    unsafe fn resize_untagged(
        &self,
        cache: &mut Cache,
        address: usize,
        expected: Expected,
        request: Request,
    ) -> Option<NonNull<u8>> {
        let purpose = sample::purpose(&self.heap, cache, request);
        // SAFETY: the caller's promise.
        self.with_chores(
            cache,
            request,
            #[inline(always)]
            |cache| unsafe {
                let block = self
                    .heap
                    .resize(cache, (address, expected), request, purpose)?;
                let (start, len) = (block.addr().get(), request.size);
                if let Some(sweeper) = self.sweeper.filter(|_| start != address) {
                    sweeper.follow(&self.heap, Span { start, len });
                }
                Some(block)
            },
        )
    }

    /// Makes a call of the general path. If that runs out of memory, a sweep may find some.
    #[inline(always)]
    fn with_chores<T>(
        &self,
        cache: &mut Cache,
        request: Request,
        call: impl Fn(&mut Cache) -> Option<T>,
    ) -> Option<T> {
        let mut sweeper = self.sweeper;
        loop {
            let outcome = call(cache);
            let is_exhausted = outcome.is_none() && cache.local.faults.is_empty();
            let finds_more =
                |it: &Sweeper| is_exhausted && it.sweep_all(&self.heap, cache, request.size);
            if !sweeper.take().is_some_and(finds_more) {
                self.do_chores(cache);
                return outcome;
            }
        }
    }

    #[inline(never)]
    fn do_chores(&self, cache: &mut Cache) {
        cache.do_chores(&self.heap);
        self.sweeper
            .inspect(|sweeper| sweeper.work(&self.heap, cache));
    }

    /// All but resident and released bytes, and pools. Makes no system call.
    pub fn stats(&self) -> Stats {
        let mut stats = census::count_blocks(&self.heap);
        stats.faults = self
            .journal
            .faults
            .load(core::sync::atomic::Ordering::Relaxed);
        if let Some(sites) = &self.sites {
            (stats.sites, stats.wrappers) = (sites.site_count(), sites.wrapper_count());
        }
        self.sweeper.inspect(|sweeper| sweeper.count(&mut stats));
        stats
    }
}
