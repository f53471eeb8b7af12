# shellcheck shell=bash
# Unpacks parts of other Debian releases into $cache. Nothing is installed, and each is fetched once.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/guarder/systems

# Debian's main archive, as this machine's apt reaches it.
mirror() {
    apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -1 | grep . ||
        { echo "apt has no lists of Debian's archive: run apt-get update" >&2 && return 1; }
}

# apt_in SUITE TOOL ARGUMENT...: runs a tool of apt's as on an empty system of that release.
apt_in() {
    local suite=$1 tool=$2 state=$cache/apt/$1
    local settings=(-qq -o Dir::State="$state" -o Dir::State::status=/dev/null -o Dir::Cache="$state"
        -o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts=/dev/null
        -o Dir::Etc::PreferencesParts=/dev/null -o APT::Sandbox::User=root -o Acquire::Languages=none)
    # Lists that are a day old may name files that the archive has dropped.
    if [[ ! $(find "$state/updated" -mtime 0 2>/dev/null) ]]; then
        mkdir -p "$state"/{lists,archives}/partial
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $(mirror) $suite main" >"$state/sources.list"
        [[ $suite != bookworm ]] || sed -i 'p; s/^deb/deb-src/' "$state/sources.list"
        apt-get "${settings[@]}" --error-on=any update >&2
        touch "$state/updated"
    fi
    "$tool" "${settings[@]}" "${@:3}"
}

# once NAME COMMAND...: runs the command in a new folder, which becomes $cache/NAME if all goes well.
once() {
    local folder=$cache/$1
    [[ ! -d $folder ]] || return 0
    echo "fetching $1"
    rm -rf "$folder.part"
    mkdir -p "$folder.part"
    (cd "$folder.part" || exit; "${@:2}")
    mv "$folder.part" "$folder"
}

# unpack_system SUITE PACKAGE...: those packages and all that they need.
unpack_system() {
    local package folder
    mkdir -p debs/partial proc sys dev tmp
    for folder in bin sbin lib lib64; do mkdir -p usr/$folder && ln -s usr/$folder $folder; done
    apt_in "$1" apt-get -o Dir::Cache::archives="$PWD/debs" install --download-only --no-install-recommends "${@:2}" >/dev/null
    for package in debs/*.deb; do dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink; done
    rm -rf debs usr/share/{doc,locale,man}
}

# unpack_kernel SUITE VERSION: the newest build of that version, as ./vmlinuz.
unpack_kernel() {
    local package
    package=$(apt_in "$1" apt-cache pkgnames linux- |
        grep -E "^linux-image-$2\..*-cloud-amd64$" | sort -V | tail -1)
    apt_in "$1" apt-get download "$package"
    dpkg-deb --fsys-tarfile ./*.deb | tar -xO --wildcards '*/vmlinuz-*' >vmlinuz
    rm ./*.deb
}

# Debian has no programs for musl, so these are built from its sources.
build_for_musl() {
    mkdir bin
    apt_in bookworm apt-get source --download-only lua5.4 mawk
    for archive in ./*.orig.tar.gz; do tar -xf "$archive"; done
    musl-gcc -w -DLUA_USE_POSIX $(ls lua-*/src/*.c | grep -v luac.c) -o bin/lua5.4
    (cd mawk-*/ && CC=musl-gcc CFLAGS=-O0 ./configure && make mawk && cp mawk ../bin) >/dev/null
}

everyday=(bash dash coreutils grep libstdc++6 perl-base lua5.4 mawk sqlite3)

fetch() {
    case $1 in
    bullseye | bookworm | trixie) once "$1" unpack_system "$1" "${everyday[@]}" g++ git python3 ;;
    guest) once guest unpack_system bookworm "${everyday[@]}" mount ;;
    linux-5.10) once "$1" unpack_kernel bullseye 5.10 ;;
    linux-6.1) once "$1" unpack_kernel bookworm 6.1 ;;
    linux-6.18) once "$1" unpack_kernel trixie-backports 6.18 ;;
    musl) once musl build_for_musl ;;
    esac
}
