/* LD_PRELOAD library that makes Landlock's version query return LANDLOCK_ABI, to emulate an older kernel. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/syscall.h>

long syscall(long number, long a, long b, long c, long d, long e, long f) {
    static long (*real_syscall)(long, ...);
    if (!real_syscall) real_syscall = dlsym(RTLD_NEXT, "syscall");
    int is_version_query = number == SYS_landlock_create_ruleset && (int)c == 1;
    return is_version_query ? atol(getenv("LANDLOCK_ABI")) : real_syscall(number, a, b, c, d, e, f);
}
