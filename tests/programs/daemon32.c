// A 32-bit x86 program with no libc. It says that it is ready, and waits for its input to end.
enum { EXIT = 1, READ = 3, WRITE = 4, GETPID = 20 };

static int call(int number, int file, char *text, int length) {
    __asm__ volatile("int $0x80" : "+a"(number) : "b"(file), "c"(text), "d"(length) : "memory");
    return number;
}

void _start(void) {
    char line[] = "ready        \n";
    for (int pid = call(GETPID, 0, 0, 0), at = 12; pid; pid /= 10) line[at--] = '0' + pid % 10;
    call(WRITE, 1, line, sizeof line - 1);
    call(READ, 0, line, 1);
    call(EXIT, 0, 0, 0);
}
