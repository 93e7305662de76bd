/* Preloaded into a process, makes the folder $NO_APPENDS behave as Databricks' /Volumes does: a file is written once,
   from its start to its end. Each refusal is also printed, in case the caller hides the error. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int inside(const char *path) {
    const char *top = getenv("NO_APPENDS");
    return top && !strncmp(path, top, strlen(top));
}

static int refuse(const char *what, const char *path) {
    fprintf(stderr, "no_appends refused %s: %s\n", what, path);
    errno = EOPNOTSUPP;
    return -1;
}

/* Whether the descriptor is of a file in the folder. Its name is left in `path`. */
static int held(int descriptor, char path[4096]) {
    char link[64];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    ssize_t size = readlink(link, path, 4095);
    path[size < 0 ? 0 : size] = 0;
    return inside(path);
}

static off64_t size_of(int descriptor) {
    struct stat found;
    return fstat(descriptor, &found) ? 0 : found.st_size;
}

static int opened(int at, const char *path, int flags, va_list rest) {
    struct stat found;
    if (inside(path) && (flags & O_ACCMODE) != O_RDONLY) {
        if ((flags & O_TMPFILE) == O_TMPFILE) return errno = EOPNOTSUPP, -1;
        if (flags & O_APPEND) return refuse("an append", path);
        if (!(flags & O_TRUNC) && !stat(path, &found) && found.st_size) return refuse("a change in place", path);
    }
    return REAL(openat64)(at, path, flags, va_arg(rest, int));
}

#define OPEN(name) \
    int name(const char *path, int flags, ...) { va_list rest; va_start(rest, flags); return opened(AT_FDCWD, path, flags, rest); }
#define OPENAT(name) \
    int name(int at, const char *path, int flags, ...) { va_list rest; va_start(rest, flags); return opened(at, path, flags, rest); }
#define FOPEN(name) \
    FILE *name(const char *path, const char *mode) { \
        if (inside(path) && (mode[0] == 'a' || (mode[0] == 'r' && strchr(mode, '+')))) return refuse("an append", path), NULL; \
        return REAL(name)(path, mode); }
#define PWRITE(name) \
    ssize_t name(int file, const void *data, size_t size, off64_t at) { \
        char path[4096]; \
        return held(file, path) && at != size_of(file) ? refuse("a write at an offset", path) : REAL(name)(file, data, size, at); }
#define TRUNCATE(name) \
    int name(const char *path, off64_t size) { return size && inside(path) ? refuse("a cut", path) : REAL(name)(path, size); } \
    int f##name(int file, off64_t size) { \
        char path[4096]; \
        return size && held(file, path) ? refuse("a cut", path) : REAL(f##name)(file, size); }

OPEN(open) OPEN(open64) OPENAT(openat) OPENAT(openat64) FOPEN(fopen) FOPEN(fopen64)
PWRITE(pwrite) PWRITE(pwrite64) TRUNCATE(truncate) TRUNCATE(truncate64)

ssize_t write(int file, const void *data, size_t size) {
    char path[4096];
    if (held(file, path) && lseek64(file, 0, SEEK_CUR) != size_of(file)) return refuse("a write at an offset", path);
    return REAL(write)(file, data, size);
}
