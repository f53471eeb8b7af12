//! Turns the table of functions into their code.

/// Gives a function of this module a name for the linker, which the library does not export.
macro_rules! alias {
    ($name:expr => $function:path) => {
        core::arch::global_asm!(
            concat!(".globl ", $name, "; .hidden ", $name),
            concat!(".set ", $name, ", {}"),
            sym $function,
        );
    };
}

/// Exports a function. `guarder_trampolines` does so for three of them, and says why.
macro_rules! export {
    (memcpy: $function:item) => { $function alias!("guarder_memcpy" => call); };
    (memmove: $function:item) => { $function alias!("guarder_memmove" => call); };
    (memset: $function:item) => { $function alias!("guarder_memset" => call); };
    ($name:ident: $function:item) => { #[unsafe(export_name = stringify!($name))] $function };
}

/// Exports `$name`, which goes straight on if `$fits`, and otherwise does `$closely`.
macro_rules! checked {
    ($name:ident($($word:ident),*), $fits:expr, |$next:ident| $closely:expr) => {
        mod $name {
            use super::*;

            type Next = unsafe extern "C" fn($($word: usize),*) -> usize;

            export! { $name:
                unsafe extern "C" fn call($($word: usize),*) -> usize {
                    // SAFETY: the arguments are those of this function, and the caller answers for them.
                    unsafe {
                        match $fits.then(|| Function::$name.bound::<Next>()) {
                            Some(Some(next)) => next($($word),*),
                            _ => closely($($word),*),
                        }
                    }
                }
            }

            #[cold]
            #[inline(never)]
            unsafe extern "C" fn closely($($word: usize),*) -> usize {
                // SAFETY: as above.
                unsafe {
                    let $next = Function::$name.find::<Next>();
                    $closely
                }
            }
        }
    };
}

macro_rules! copy {
    ($name:ident, $fortified:ident ($($word:ident),*) => $copying:expr) => {
        copy!($name ($($word),*) => $copying);
        copy!($fortified ($($word,)* room) room => $copying);
    };
    ($name:ident ($($word:ident),*) => $copying:expr) => {
        copy!($name ($($word),*) (usize::MAX) => $copying);
    };
    ($name:ident ($($word:ident),*) $room:tt => $copying:expr) => {
        checked!(
            $name($($word),*),
            crate::raw::surely_fit(#[inline(always)] |heap| $copying.surely_fits(heap)),
            |next| match $copying.check_closely($room, next.is_some()) {
                Some(result) => result,
                None => next.unwrap_unchecked()($($word),*),
            }
        );
    };
}

/// `$fields` is both a value and a pattern, so that a check can pass on other arguments.
macro_rules! transfer {
    ($kind:ident $fields:tt => $name:ident($($word:ident),*)) => {
        checked!(
            $name($($word),*),
            crate::raw::surely_fit(#[inline(always)] |heap| heap.holds($kind $fields.range())),
            |next| match next {
                Some(next) => $kind $fields.check_closely(&|$kind $fields| next($($word),*)),
                None => transfer::before_relocation(Function::$name, &[$($word),*]),
            }
        );
    };
}

macro_rules! format {
    ($name:ident, $with:path, ($($word:ident),*) => $format:expr) => {
        variadic!($name, |call| {
            let [$($word),*] = call.words();
            // SAFETY: the caller answers for the arguments.
            unsafe { $format.decide(Function::$name, || $with(call, [$($word),*].len())) }
        });
    };
}

/// Exports `$name`, which keeps its arguments and its caller while `$decide` gives a `Verdict`.
macro_rules! variadic {
    ($name:ident, |$call:ident| $decide:expr) => {
        mod $name {
            use super::*;

            #[unsafe(export_name = stringify!($name))]
            #[unsafe(naked)]
            unsafe extern "C" fn call() {
                #[cfg(target_arch = "x86_64")]
                core::arch::naked_asm!(
                    ".cfi_startproc; lea r11, [rip + {}]; jmp {}; .cfi_endproc",
                    sym decide, sym crate::calls::variadic::enter,
                );
                #[cfg(target_arch = "aarch64")]
                core::arch::naked_asm!(
                    ".cfi_startproc; adrp x9, {0}; add x9, x9, :lo12:{0}; b {1}; .cfi_endproc",
                    sym decide, sym crate::calls::variadic::enter,
                );
            }

            extern "C" fn decide(
                $call: &crate::calls::variadic::Call,
            ) -> crate::calls::variadic::Verdict {
                $decide
            }
        }
    };
}

macro_rules! declare {
    (
        copies { $($copy:ident $(, $fortified:ident)? ($($word:ident),*) => $copying:expr;)* }
        transfers { $(
            $kind:ident $fields:tt => $transfer:ident $words:tt $(, $form:ident $form_words:tt)*;
        )* }
        formats { $($(#[$only:meta])? $format:ident, $listed:ident $fixed:tt => $formatting:expr;)* }
        others { $($other:ident),* }
        helpers { $($helper:ident = $helper_name:expr,)* }
    ) => {
        $(copy!($copy $(, $fortified)? ($($word),*) => $copying);)*
        $(
            transfer!($kind $fields => $transfer $words);
            $(#[cfg(target_env = "gnu")] transfer!($kind $fields => $form $form_words);)*
        )*
        $(
            $(#[$only])? format!($format, variadic::Call::rest, $fixed => $formatting);
            $(#[$only])? format!($listed, variadic::Call::list, $fixed => $formatting);
        )*
        declare!(
            $($copy, $($fortified,)?)* $($transfer, $($form,)*)* $($format, $listed,)* $($other,)*
            ; $($helper = $helper_name,)*
        );
    };
    ($($name:ident,)* ; $($helper:ident = $helper_name:expr,)*) => {
        #[derive(Clone, Copy, PartialEq)]
        #[allow(non_camel_case_types)]
        #[cfg_attr(target_env = "musl", allow(dead_code))]
        enum Function { $($name,)* $($helper,)* }

        /// In the order of `Function`.
        const NAMES: &[&str] = &[$(stringify!($name),)* $($helper_name,)*];
        const FIRST_HELPER: usize = [$(Function::$name),*].len();
    };
}
