//! The functions of libc that `libguarder.so` stands in front of.
//!
//! Each checks that it stays within its heap blocks, and then goes on to the definition that would
//! have won without ours: libc's, or a hook in a later library. So the result, `errno` and
//! cancellation are that definition's.
//!
//! Every argument and result is a word, as the registers hold it. No frame here has a destructor,
//! since a cancelled thread unwinds through them.

#[macro_use]
mod declare;
mod copy;
mod format;
#[cfg(target_env = "gnu")]
mod loader;
mod next;
mod transfer;
mod unhooked;
mod variadic;
mod watched;

use guarder_trampolines as _;

use copy::Copying;
use format::Format;
use transfer::{Incoming, IncomingItems, Line, Outgoing, OutgoingItems, Packet};

/// Another library's `ifunc` resolver has called a function that needs libc to have started.
#[cold]
fn too_early() -> ! {
    crate::malloc::system::refuse(c"guarder: a function of libc was called during relocation\n")
}

/// `wchar_t`.
type Wide = u32;

declare! {
    // A fortified form has one more argument: the room that the compiler knows of.
    copies {
        memcpy, __memcpy_chk (to, from, len) => Copying::array::<u8>(to, from, len);
        memmove, __memmove_chk (to, from, len) => Copying::array::<u8>(to, from, len);
        mempcpy, __mempcpy_chk (to, from, len) => Copying::array::<u8>(to, from, len).giving_end();
        memset, __memset_chk (to, value, len) => Copying::fill::<u8>(to, value, len);
        bzero (to, len) => Copying::fill::<u8>(to, 0, len);
        explicit_bzero, __explicit_bzero_chk (to, len) => Copying::fill::<u8>(to, 0, len);
        strcpy, __strcpy_chk (to, from) => Copying::string::<u8>(to, from, None);
        stpcpy, __stpcpy_chk (to, from) => Copying::string::<u8>(to, from, None).giving_end();
        strncpy, __strncpy_chk (to, from, len) => Copying::field::<u8>(to, from, len);
        stpncpy, __stpncpy_chk (to, from, len) => Copying::field::<u8>(to, from, len).giving_end();
        strcat, __strcat_chk (to, from) => Copying::suffix::<u8>(to, from, None);
        strncat, __strncat_chk (to, from, most) => Copying::suffix::<u8>(to, from, Some(most));
        wmemcpy, __wmemcpy_chk (to, from, len) => Copying::array::<Wide>(to, from, len);
        wmemmove, __wmemmove_chk (to, from, len) => Copying::array::<Wide>(to, from, len);
        wmempcpy, __wmempcpy_chk (to, from, len) => Copying::array::<Wide>(to, from, len).giving_end();
        wmemset, __wmemset_chk (to, value, len) => Copying::fill::<Wide>(to, value, len);
        wcscpy, __wcscpy_chk (to, from) => Copying::string::<Wide>(to, from, None);
        wcpcpy, __wcpcpy_chk (to, from) => Copying::string::<Wide>(to, from, None).giving_end();
        wcsncpy, __wcsncpy_chk (to, from, len) => Copying::field::<Wide>(to, from, len);
        wcpncpy, __wcpncpy_chk (to, from, len) => Copying::field::<Wide>(to, from, len).giving_end();
        wcscat, __wcscat_chk (to, from) => Copying::suffix::<Wide>(to, from, None);
        wcsncat, __wcsncat_chk (to, from, most) => Copying::suffix::<Wide>(to, from, Some(most));
    }

    // Only glibc has the forms after the first.
    transfers {
        Incoming { to, len } =>
            read(file, to, len),
            __read_chk(file, to, len, room);
        Incoming { to, len } =>
            pread(file, to, len, offset),
            pread64(file, to, len, offset),
            __pread_chk(file, to, len, offset, room),
            __pread64_chk(file, to, len, offset, room);
        Packet { to, len, flags } =>
            recv(socket, to, len, flags),
            __recv_chk(socket, to, len, room, flags);
        Packet { to, len, flags } =>
            recvfrom(socket, to, len, flags, sender, sender_len),
            __recvfrom_chk(socket, to, len, room, flags, sender, sender_len);
        IncomingItems { to, size, count } =>
            fread(to, size, count, stream),
            fread_unlocked(to, size, count, stream),
            __fread_chk(to, room, size, count, stream),
            __fread_unlocked_chk(to, room, size, count, stream);
        Line { to, limit } =>
            fgets(to, limit, stream),
            fgets_unlocked(to, limit, stream),
            __fgets_chk(to, room, limit, stream),
            __fgets_unlocked_chk(to, room, limit, stream);
        Outgoing { from, len } =>
            write(file, from, len);
        Outgoing { from, len } =>
            pwrite(file, from, len, offset),
            pwrite64(file, from, len, offset);
        Outgoing { from, len } =>
            send(socket, from, len, flags);
        Outgoing { from, len } =>
            sendto(socket, from, len, flags, receiver, receiver_len);
        OutgoingItems { from, size, count } =>
            fwrite(from, size, count, stream),
            fwrite_unlocked(from, size, count, stream);
    }

    // The first takes `...` after these arguments, and the second a `va_list`.
    formats {
        sprintf, vsprintf (to, format) => Format::new(to, usize::MAX, format);
        snprintf, vsnprintf (to, limit, format) => Format::new(to, limit, format);
        #[cfg(target_env = "gnu")]
        __sprintf_chk, __vsprintf_chk (to, flag, room, format) =>
            Format::new(to, usize::MAX, format).fortified(flag, room, 0);
        #[cfg(target_env = "gnu")]
        __snprintf_chk, __vsnprintf_chk (to, limit, flag, room, format) =>
            Format::new(to, limit, format).fortified(flag, room, limit);
    }

    // Passed on here too, but not checked. See `loader`, `watched` and `unhooked`.
    others {
        dlopen, dlmopen, dlsym, dlvsym,
        sigaction, signal, __sysv_signal, prctl, chroot,
        pthread_key_create, pthread_key_delete, pthread_setspecific, pthread_getcpuclockid,
        pthread_getattr_np, pthread_attr_getstack
    }

    // What this library needs of libc itself, past any hook.
    helpers {
        Move = "memmove",
        Fill = "memset",
        Length = "strnlen",
        WideLength = "wcsnlen",
        Print = if cfg!(target_env = "gnu") { "__vsnprintf_chk" } else { "vsnprintf" },
    }
}
