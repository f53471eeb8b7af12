# make -C ffi [install | uninstall | deb]; docs/install.md describes the variables.

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
# Both are written into the installed files. Some shells leave the `~` of `PREFIX=~/.local` as it is.
$(foreach name,PREFIX LIBDIR,$(if $(filter-out /%,$(firstword $($(name)))), \
	$(error $(name) must be an absolute path, not '$($(name))')))
CARGO ?= cargo
NM ?= nm
OBJCOPY ?= objcopy
MAINTAINER ?= guarder maintainers

# A folder of its own, since the installed library has a soname, and one in `target/release` must not.
OUT ?= ../target/install

version := $(shell sed -n 's/^version = "\(.*\)"/\1/p' ../Cargo.toml)
soname := libguarder.so.0
sources := Makefile ../Cargo.toml ../Cargo.lock \
	$(shell find ../src . -name '*.rs' -o -name Cargo.toml)
cargo_rustc = $(CARGO) rustc --release --locked --target-dir $(OUT)/cargo
# Rust links musl statically unless told otherwise, and then builds no shared library.
target := $(or $(CARGO_BUILD_TARGET),$(shell $(CARGO) -vV 2>/dev/null | sed -n 's/^host: //p'))
shared = $(if $(findstring musl,$(target)),RUSTFLAGS="$$RUSTFLAGS -Ctarget-feature=-crt-static")
built = $(OUT)/cargo/$(CARGO_BUILD_TARGET)/release
products = $(addprefix $(OUT)/,$(soname) libguarder.a guarder guarder.1)

.PHONY: all install uninstall deb
.DELETE_ON_ERROR:

all: $(products)

# The archive becomes one object with no global symbols but the shared library's exports.
# Otherwise Rust's runtime would clash with a program's, and its `fmod` and kin would hide libm's.
$(OUT)/$(soname) $(OUT)/libguarder.a &: $(sources)
	$(shared) $(cargo_rustc) -p guarder-ffi -- -C link-arg=-Wl,-soname,$(soname)
	cp $(built)/libguarder.so $(OUT)/$(soname)
	$(shared) $(cargo_rustc) -p guarder-archive
	$(NM) -D --defined-only $(OUT)/$(soname) | cut -d' ' -f3 > $(OUT)/exports
	$(LD) -r --force-group-allocation -u malloc -o $(OUT)/guarder.o $(built)/libguarder.a
	$(OBJCOPY) --keep-global-symbols=$(OUT)/exports --strip-debug -R .llvmbc -R .llvmcmd $(OUT)/guarder.o
	$(AR) rcsD $(OUT)/libguarder.a $(OUT)/guarder.o

$(OUT)/guarder: $(sources)
	$(cargo_rustc) -p guarder-launcher -- -C strip=symbols
	cp $(built)/guarder $@

# The options come from the manual's table, which is tested against the code.
$(OUT)/guarder.1: package/guarder.1.in ../docs/options.md Makefile ../Cargo.toml
	mkdir -p $(OUT)
	sed -n '/^## Every option/,/^## Presets/s/^| `\(.*\)` | \(.*\) | \(.*\) | \(.*\) |$$/.TP\n.BR \1 " (\2; default \3)"\n\4./p' \
		../docs/options.md > $@.options
	sed -e 's/@VERSION@/$(version)/' -e '/@OPTIONS@/{r $@.options' -e 'd}' $< > $@

install: all
	install -D -m 755 -t "$(DESTDIR)$(PREFIX)/bin" $(OUT)/guarder
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/include" include/guarder.h
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/man/man1" $(OUT)/guarder.1
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/doc/guarder" ../docs/*
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/doc/guarder/examples" ../examples/*.*
	sed -i 's|](\.\./examples/|](examples/|g' "$(DESTDIR)$(PREFIX)"/share/doc/guarder/*.md
	install -D -m 644 -t "$(DESTDIR)$(LIBDIR)" $(OUT)/$(soname) $(OUT)/libguarder.a
	ln -sf $(soname) "$(DESTDIR)$(LIBDIR)/libguarder.so"
	$(call install_template,pkgconfig,guarder.pc)
	$(call install_template,cmake/guarder,guarder-config.cmake)
	$(call install_template,cmake/guarder,guarder-config-version.cmake)
	$(refresh_loader)

uninstall:
	rm -f $(foreach file,bin/guarder include/guarder.h share/man/man1/guarder.1,"$(DESTDIR)$(PREFIX)/$(file)")
	rm -f $(foreach file,$(soname) libguarder.so libguarder.a pkgconfig/guarder.pc,"$(DESTDIR)$(LIBDIR)/$(file)")
	rm -rf "$(DESTDIR)$(PREFIX)/share/doc/guarder" "$(DESTDIR)$(LIBDIR)/cmake/guarder"
	$(refresh_loader)

install_template = sed -e 's|@PREFIX@|$(PREFIX)|; s|@LIBDIR@|$(LIBDIR)|; s|@VERSION@|$(version)|' package/$2.in \
	| install -D -m 644 /dev/stdin "$(DESTDIR)$(LIBDIR)/$1/$2"

# The loader's cache covers only the system's own folders.
LDCONFIG ?= /sbin/ldconfig
system_folders = $(foreach top,/ /usr/ /usr/local/,$(top)lib $(top)lib64 $(top)lib/%-linux-gnu)
in_system = $(filter $(system_folders),$(abspath $(LIBDIR)))
refresh_loader = $(if $(DESTDIR),,$(if $(in_system),if [ "$$(id -u)" = 0 ]; then $(LDCONFIG); fi))

ARCHITECTURE ?= $(shell dpkg --print-architecture)
stage = $(OUT)/deb
oldest_glibc = 2.31

deb: all
	rm -rf "$(stage)"
	$(MAKE) install DESTDIR="$(stage)" PREFIX=/usr LIBDIR=/usr/lib
	@# The libraries run on any glibc from the oldest on. The launcher does so only if it is static.
	$(cargo_rustc) -p guarder-launcher -- -C strip=symbols -C target-feature=+crt-static
	install -m 755 $(built)/guarder "$(stage)/usr/bin"
	gzip -9n "$(stage)/usr/share/man/man1/guarder.1"
	install -d -m 755 "$(stage)" "$(stage)/DEBIAN"
	echo 'activate-noawait ldconfig' > "$(stage)/DEBIAN/triggers"
	sed -e 's|@VERSION@|$(version)|; s|@ARCHITECTURE@|$(ARCHITECTURE)|' \
		-e 's|@MAINTAINER@|$(MAINTAINER)|; s|@GLIBC@|$(oldest_glibc)|' package/control.in > "$(stage)/DEBIAN/control"
	dpkg-deb --root-owner-group --build "$(stage)" $(OUT)
