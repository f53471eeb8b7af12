// Every function that the library checks: its name, what it does, and a letter for each argument.
// t: to, f: from, n: the count or limit, i: the size of an item, r: the room, d: a descriptor,
// s: a stream, v: a value to fill with, 0: zero, p: a format, l: a va_list.
#define PAIR(X, name, kind, letters) X(name, kind, letters) X(__##name##_chk, kind, letters "r")

#define FUNCTIONS(X)                                                                                   \
    PAIR(X, memcpy, ARRAY, "tfn") PAIR(X, memmove, ARRAY, "tfn") PAIR(X, mempcpy, ARRAY, "tfn")        \
    PAIR(X, wmemcpy, ARRAY, "tfn") PAIR(X, wmemmove, ARRAY, "tfn") PAIR(X, wmempcpy, ARRAY, "tfn")     \
    PAIR(X, memset, FILL, "tvn") PAIR(X, wmemset, FILL, "tvn")                                         \
    X(bzero, CLEAR, "tn") PAIR(X, explicit_bzero, CLEAR, "tn")                                         \
    PAIR(X, strcpy, STRING, "tf") PAIR(X, stpcpy, STRING, "tf")                                        \
    PAIR(X, wcscpy, STRING, "tf") PAIR(X, wcpcpy, STRING, "tf")                                        \
    PAIR(X, strncpy, FIELD, "tfn") PAIR(X, stpncpy, FIELD, "tfn")                                      \
    PAIR(X, wcsncpy, FIELD, "tfn") PAIR(X, wcpncpy, FIELD, "tfn")                                      \
    PAIR(X, strcat, SUFFIX, "tf") PAIR(X, strncat, SUFFIX, "tfn")                                      \
    PAIR(X, wcscat, SUFFIX, "tf") PAIR(X, wcsncat, SUFFIX, "tfn")                                      \
    X(sprintf, FORMAT, "tp") X(__sprintf_chk, FORMAT, "t0rp")                                          \
    X(vsprintf, FORMAT, "tpl") X(__vsprintf_chk, FORMAT, "t0rpl")                                      \
    X(snprintf, FORMAT, "tnp") X(__snprintf_chk, FORMAT, "tn0rp")                                      \
    X(vsnprintf, FORMAT, "tnpl") X(__vsnprintf_chk, FORMAT, "tn0rpl")                                  \
    PAIR(X, read, INPUT, "dtn") PAIR(X, pread, INPUT, "dtn0") PAIR(X, pread64, INPUT, "dtn0")          \
    X(recv, INPUT, "dtn0") X(__recv_chk, INPUT, "dtnr0")                                               \
    X(recvfrom, INPUT, "dtn000") X(__recvfrom_chk, INPUT, "dtnr000")                                   \
    X(fread, INPUT, "tins") X(__fread_chk, INPUT, "trins")                                             \
    X(fread_unlocked, INPUT, "tins") X(__fread_unlocked_chk, INPUT, "trins")                           \
    X(fgets, LINE, "tns") X(__fgets_chk, LINE, "trns")                                                 \
    X(fgets_unlocked, LINE, "tns") X(__fgets_unlocked_chk, LINE, "trns")                               \
    X(write, OUTPUT, "dfn") X(pwrite, OUTPUT, "dfn0") X(pwrite64, OUTPUT, "dfn0")                      \
    X(send, OUTPUT, "dfn0") X(sendto, OUTPUT, "dfn000")                                                \
    X(fwrite, OUTPUT, "fins") X(fwrite_unlocked, OUTPUT, "fins")
