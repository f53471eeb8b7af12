/* What guarder offers beyond the malloc family. Link with `pkg-config --cflags --libs guarder`. */
#ifndef GUARDER_H
#define GUARDER_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* As malloc, from addresses that only this partition ever uses: to keep secrets, or untrusted
 * input, apart from everything else. Release the block with free. */
void *guarder_malloc_in(uint16_t partition, size_t size);

/* Checks every block and every free slot now. Damage is reported like any other fault, so the
 * number of faults returned is above 0 only under on_error=log. */
size_t guarder_check_heap(void);

/* Bytes from p to the end of its block's requested size. 0 if p is in guarder's heap but in no live
 * block; SIZE_MAX if p is not guarder's. Takes no lock. */
size_t guarder_object_size(const void *p);

/* Writes the heap's statistics as JSON, as snprintf would: at most size bytes with the NUL,
 * returning the length of the whole text. */
size_t guarder_stats_json(char *buffer, size_t size);

/* Writes the heap profile to an open file, in pprof's format. Returns 0, or an error number: that
 * of write, or ENODATA if the profile option is off. */
int guarder_write_profile(int descriptor);

/* Code addresses, innermost first. Each lies within its call instruction, ready for addr2line. */
struct guarder_trace {
    const uintptr_t *frames;
    size_t count;
};

/* Valid until the hook returns. Later versions only add fields at the end. */
struct guarder_fault {
    size_t size;                    /* of this struct */
    const char *kind;               /* "double free", "heap overflow", ... */
    const char *summary;            /* the first line, after "guarder: " */
    const void *address;
    const void *block;              /* NULL if no block is concerned */
    size_t block_size;              /* as requested */
    struct guarder_trace detected;
    struct guarder_trace allocated; /* empty unless the block was sampled */
    struct guarder_trace freed;
};

/* Calls hook after each fault's report and before the abort, on the faulting thread, perhaps in a
 * signal handler. The hook must return or end the process. NULL removes it. */
void guarder_set_fault_hook(void (*hook)(const struct guarder_fault *fault));

#ifdef __cplusplus
}
#endif

#endif
