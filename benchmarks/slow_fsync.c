/* Preloaded into every server of a sample, so that each fsync takes DELAY_MICROSECONDS longer. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <unistd.h>

static int delayed(const char *name, int descriptor) {
    usleep(DELAY_MICROSECONDS);
    return ((int (*)(int))dlsym(RTLD_NEXT, name))(descriptor);
}

int fsync(int descriptor) { return delayed("fsync", descriptor); }
int fdatasync(int descriptor) { return delayed("fdatasync", descriptor); }
