//! Each defence, through the library: at every kind of size, under each preset that has it, beside
//! the same program without its bug, and with the defence switched off, when the test must fail.

mod support;

use support::{SIGABRT, SIGSEGV, Scenario, scenario};

const ALL: &[&str] = &["fast", "default", "strict"];
const WIPING: &[&str] = &["default", "strict"];

/// Sizes with and without padding and offsets, in slots below a page, from a page up, and the largest.
const IN_SLOTS: &[usize] = &[1, 8, 16, 24, 100, 1000, 4096, 20_000, 126_975];
/// Sizes with pages of their own.
const LARGE: &[usize] = &[126_976, (3 << 20) + 5];
const EVERY_KIND: &[usize] = &[
    1,
    8,
    16,
    24,
    100,
    1000,
    4096,
    20_000,
    126_975,
    126_976,
    (3 << 20) + 5,
];

/// Leaves only the checks that a call makes of its own block.
const NO_INSPECTION: &str = "neighbour_interval=off,patrol_interval=off";

/// A case of `defences.c`, and where to try it.
#[derive(Clone, Copy)]
struct Trial {
    case: &'static str,
    presets: &'static [&'static str],
    sizes: &'static [usize],
    count: usize,
    options: &'static str,
    /// The setting without which the trial must fail.
    switch: Option<&'static str>,
}

fn trial(case: &'static str) -> Trial {
    Trial {
        case,
        presets: ALL,
        sizes: EVERY_KIND,
        count: 0,
        options: "",
        switch: None,
    }
}

impl Trial {
    fn under(self, presets: &'static [&'static str]) -> Self {
        Self { presets, ..self }
    }

    fn at(self, sizes: &'static [usize]) -> Self {
        Self { sizes, ..self }
    }

    fn count(self, count: usize) -> Self {
        Self { count, ..self }
    }

    fn with(self, options: &'static str) -> Self {
        Self { options, ..self }
    }

    fn fails_with(self, switch: &'static str) -> Self {
        Self {
            switch: Some(switch),
            ..self
        }
    }

    fn scenario(self, preset: &str, size: usize, guilty: bool, more: &str) -> Scenario {
        let program = scenario("defences.c", self.case)
            .arg(size)
            .arg(u8::from(guilty));
        program
            .arg(self.count)
            .options(&format!("{preset},{},{more}", self.options))
    }

    fn each(self) -> impl Iterator<Item = (&'static str, usize)> {
        let sizes = move |&preset| self.sizes.iter().map(move |&size| (preset, size));
        // Under qemu-user, a process is too dear to try them all.
        let step = if support::emulated() { 13 } else { 1 };
        self.presets.iter().flat_map(sizes).step_by(step)
    }

    fn switched_off(self) -> Option<Scenario> {
        Some(self.scenario(self.presets[0], self.sizes[0], true, self.switch?))
    }

    #[track_caller]
    fn dies(self, signal: i32, message: &str) {
        for (preset, size) in self.each() {
            let control = self.scenario(preset, size, false, "").succeeds();
            assert_eq!(control.stderr, "", "{control}");
            let outcome = self.scenario(preset, size, true, "").dies(signal, message);
            let names_address = signal != SIGABRT || outcome.stderr.contains(&outcome.stdout);
            assert!(names_address, "{outcome}");
        }
        self.switched_off().map(Scenario::succeeds);
    }

    #[track_caller]
    fn is_reported(self, kind: &str) {
        self.dies(SIGABRT, &format!("guarder: {kind}"));
    }

    #[track_caller]
    fn faults(self) {
        self.dies(SIGSEGV, "");
    }

    #[track_caller]
    fn holds(self) {
        for (preset, size) in self.each() {
            self.scenario(preset, size, true, "").succeeds();
        }
        if let Some(outcome) = self.switched_off().map(Scenario::output) {
            assert!(outcome.stderr.contains(": expected "), "{outcome}");
        }
    }
}

#[test]
fn a_double_free_is_reported() {
    for case in [
        "double_free",
        "double_free_after_others",
        "realloc_after_free",
        "free_after_realloc",
    ] {
        trial(case).is_reported("double free");
    }
    trial("double_free")
        .at(&[0, 100 << 20])
        .is_reported("double free");
    trial("double_free_from_a_thread").is_reported("double free");
}

#[test]
fn a_free_of_what_is_no_block_is_reported() {
    for case in ["free_inside", "free_aligned_inside", "realloc_inside"] {
        trial(case).is_reported("invalid free");
    }
    for kind in 0..6 {
        trial("free_foreign")
            .at(&[24])
            .count(kind)
            .is_reported("invalid free");
    }
}

#[test]
fn one_byte_past_a_block_is_reported() {
    for case in [
        "overflow",
        "overflow_by_nul",
        "overflow_then_realloc",
        "overflow_after_shrinking",
        "overflow_after_growing",
    ] {
        trial(case)
            .fails_with("canary=off")
            .is_reported("heap overflow");
    }
    for alignment in [64, 4096, 1 << 20] {
        trial("overflow_when_aligned")
            .count(alignment)
            .is_reported("heap overflow");
    }
}

#[test]
fn one_byte_before_a_block_is_reported() {
    for case in ["underflow", "underflow_then_realloc"] {
        // The byte may be the last of another slot, which an inspection would blame.
        let underflow = trial(case).with(NO_INSPECTION);
        underflow
            .fails_with("canary=off")
            .is_reported("heap underflow");
    }
}

#[test]
fn a_write_that_skips_the_canary_is_reported() {
    let gap = |case| trial(case).with(NO_INSPECTION).fails_with("wipe=off");
    let (after, before) = (gap("overflow_with_a_gap"), gap("underflow_with_a_gap"));
    // The byte after the canary, in what rounds each of these up to 16.
    let padding = after.at(&[1, 17, 100, 900]).count(8);
    padding.is_reported("heap overflow");
    for skipped in [8, 31] {
        let margin = |side: Trial| side.under(WIPING).at(&[1024, 4096, 20_000, 126_975]);
        margin(after).count(skipped).is_reported("heap overflow");
        margin(before).count(skipped).is_reported("heap underflow");
    }
    let pages = |case| trial(case).at(LARGE).fails_with("canary=off");
    pages("write_to_the_last_page").is_reported("heap overflow");
    pages("write_to_the_first_page").is_reported("heap underflow");
}

#[test]
fn an_underflow_outlasts_the_life_of_the_slot_before() {
    for case in ["underflow_then_free_the_rest", "underflow_then_allocate"] {
        let underflow = trial(case).under(WIPING).with(NO_INSPECTION);
        // It is that slot's overflow, if that slot is checked first.
        underflow
            .at(&[1, 8, 16, 24, 40, 100, 200])
            .count(5000)
            .is_reported("");
    }
}

#[test]
fn a_write_after_free_is_reported_before_reuse() {
    let slots = |case| trial(case).at(IN_SLOTS).with(NO_INSPECTION);
    slots("write_after_free")
        .under(WIPING)
        .is_reported("write after free");
    // Without `wipe` only the mark is checked, which may be any word of the block.
    slots("fill_after_free")
        .count(0x42)
        .is_reported("write after free");
    let zeroes = slots("fill_after_free").at(&[4096, 20_000]);
    zeroes.is_reported("write after free");
    let unwiped = "wipe=off,neighbour_interval=off,patrol_interval=off";
    let small = zeroes.under(&["fast"]).at(&[8, 100]).with(unwiped);
    small.is_reported("write after free");
}

#[test]
fn a_write_after_free_is_reported_before_release() {
    let release = trial("write_before_release")
        .under(WIPING)
        .with(NO_INSPECTION);
    release
        .at(&[100, 1000])
        .count(30_000)
        .is_reported("write after free");
    release
        .at(&[20_000])
        .count(500)
        .is_reported("write after free");
}

#[test]
fn a_write_after_free_is_reported_as_its_batch_is_handed_in() {
    let soon = trial("write_before_hand_in").with(NO_INSPECTION);
    let small = soon.under(WIPING).at(&[1, 24, 100, 1000]);
    small.fails_with("wipe=off").is_reported("write after free");
}

#[test]
fn a_write_to_a_freed_block_is_reported_at_exit() {
    let last = trial("write_after_free_and_exit").fails_with("patrol_interval=off");
    let sizes = last.under(WIPING).at(IN_SLOTS);
    sizes.is_reported("write after free");
    let small = last.under(&["fast"]).at(&[1, 100, 1000]);
    small.is_reported("write after free");
    let early = trial("write_after_free_during_clean_up").count(100);
    early.at(&[24, 1000]).is_reported("write after free");
}

#[test]
fn the_first_page_of_a_poisoned_block_is_checked_at_exit() {
    let earlier = trial("write_after_two_frees_and_exit").under(&["strict"]);
    let big = earlier.at(&[17_000, 20_000, 22_000]);
    big.is_reported("write after free");
}

#[test]
fn poison_shows_a_null_and_is_no_pointer() {
    let poisoned = |case| trial(case).under(&["strict"]).fails_with("poison=off");
    let null = poisoned("null_after_free").at(&[24, 1, 8, 100, 1000, 20_000]);
    null.is_reported("write after free");
    null.under(&["default"])
        .with("poison=on")
        .is_reported("write after free");
    poisoned("is_poisoned").at(&[24, 1000, 20_000]).holds();
}

#[test]
fn asking_the_size_of_what_is_no_block_is_reported() {
    trial("size_after_free").is_reported("use after free");
    trial("size_inside").is_reported("invalid free");
    trial("size_of_foreign").at(&[24]).holds();
}

#[test]
fn a_freed_large_block_is_overlapped_at_no_set_time() {
    let overlap = trial("is_overlapped_at_no_set_time").at(&[3_000_000]);
    let overlap = overlap.under(&["strict", "default"]);
    overlap.fails_with("entropy=0").holds();
}

#[test]
fn a_freed_large_block_faults() {
    trial("touch_after_free").at(LARGE).faults();
    trial("touch_after_free")
        .at(LARGE)
        .with("guard_markers=off")
        .faults();
}

#[test]
fn freed_contents_are_erased() {
    for case in ["is_erased", "lost_tail_is_erased"] {
        let erasure = trial(case)
            .under(WIPING)
            .at(&[1000, 200, 20_000, 126_975, 3 << 20]);
        erasure.fails_with("wipe=off").holds();
    }
}

#[test]
fn neighbours_are_checked() {
    for case in ["overflow_beside_a_free", "overflow_beside_a_malloc"] {
        let neighbours = trial(case)
            .with("patrol_interval=off")
            .fails_with("neighbour_interval=off");
        neighbours
            .at(&[24, 200])
            .count(100_000)
            .is_reported("heap overflow");
        neighbours
            .under(WIPING)
            .at(&[5000])
            .count(2000)
            .is_reported("heap overflow");
    }
}

#[test]
fn the_patrol_finds_damage_that_no_call_comes_near() {
    let patrol = |case| {
        trial(case)
            .with("neighbour_interval=off")
            .fails_with("patrol_interval=off")
    };
    let overflow = patrol("overflow_and_carry_on").at(&[200, 5000, 3 << 20]);
    let dangling = patrol("write_after_free_and_carry_on").at(&[200, 5000]);
    overflow
        .under(WIPING)
        .count(1_000_000)
        .is_reported("heap overflow");
    dangling
        .under(WIPING)
        .count(1_000_000)
        .is_reported("write after free");
    overflow
        .under(&["fast"])
        .count(8_000_000)
        .is_reported("heap overflow");
}

/// Under `fast` the slots of larger sizes all start a page, and so are never inspected.
const INSPECTED: &[usize] = &[1, 100, 4096, 262_144, 3 << 20];

#[test]
fn the_heap_is_checked_on_demand() {
    let check = |case| trial(case).with(NO_INSPECTION);
    check("overflow_and_check")
        .at(INSPECTED)
        .is_reported("heap overflow");
    check("overflow_and_check")
        .under(WIPING)
        .is_reported("heap overflow");
    let dangling = check("write_after_free_and_check").under(WIPING);
    dangling.at(IN_SLOTS).is_reported("write after free");
    let counted = trial("count_faults").at(INSPECTED);
    counted
        .with("on_error=log,neighbour_interval=off,patrol_interval=off")
        .holds();
}

#[test]
fn the_heap_is_checked_at_exit() {
    let options = "check_at_exit,neighbour_interval=off,patrol_interval=off";
    let at_exit = |case| trial(case).with(options).fails_with("check_at_exit=off");
    at_exit("overflow_and_exit")
        .at(INSPECTED)
        .is_reported("heap overflow");
    let dangling = at_exit("write_after_free_and_exit").under(WIPING);
    dangling.at(IN_SLOTS).is_reported("write after free");
}

#[test]
fn guards_lie_among_small_blocks_and_around_large_ones() {
    for options in ["guard_markers=on", "guard_markers=off"] {
        // A guard between two blocks so near each other needs pages of 4 KiB.
        if support::target().is_none() {
            let between = trial("read_between_blocks")
                .with(options)
                .fails_with("guard_ratio=0");
            between.at(&[200]).count(20_000).faults();
            between.at(&[5000, 14_000]).count(1000).faults();
        }
        trial("read_far_past").at(LARGE).with(options).faults();
        trial("read_far_before").at(LARGE).with(options).faults();
        trial("write_to_empty").at(&[0]).with(options).faults();
    }
}

#[test]
fn addresses_are_random() {
    let addresses = trial("has_many_addresses").at(&[8, 1000, 20_000, 262_144]);
    addresses
        .under(WIPING)
        .count(400)
        .fails_with("entropy=0,quarantine=off")
        .holds();
    addresses.under(&["fast"]).count(4).holds();
    let offsets = trial("has_offsets").under(WIPING).at(&[1000, 20_000]);
    offsets.fails_with("offset_reserve=0").holds();
    let skipped = trial("skips_slots").under(WIPING).at(&[8]).count(100_000);
    skipped.fails_with("overprovision=0").holds();
}

#[test]
fn a_freed_slot_waits() {
    let wait = trial("waits").at(&[24, 100]);
    // So short a wait also comes from a thread's lists, which no option turns off.
    wait.under(&["fast"]).count(2).holds();
    let wait = wait.fails_with("quarantine=off");
    wait.under(&["default"]).count(128).holds();
    wait.under(&["strict"]).count(2048).holds();
}

#[test]
fn each_canary_differs_and_ends_a_string() {
    trial("has_its_own_canary").fails_with("canary=off").holds();
}

#[test]
fn no_record_lies_among_the_blocks() {
    let flood = trial("outlives_a_flood")
        .with("canary=off,wipe=off,neighbour_interval=off,patrol_interval=off");
    flood.at(&[200, 5000]).count(2000).holds();
    flood.at(LARGE).count(10).holds();
}
