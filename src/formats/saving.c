#include "formats/saving.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

_Static_assert(GW_PATH_BYTES >= PATH_MAX, "realpath() writes that many");

gw_status gw_path_expand(const char *path, gw_path *out, gw_error *err)
{
    if (path[0] != '~' || (path[1] != '/' && path[1] != '\0'))
        return gw_path_join(path, "", out, err);
    const char *home = getenv("HOME");
    struct passwd entry, *user = NULL;
    char strings[GW_PATH_BYTES];
    if ((!home || !*home) && getpwuid_r(getuid(), &entry, strings, sizeof strings, &user) == 0 && user)
        home = user->pw_dir;
    if (!home || !*home)
        return GW_FAIL(err, GW_BAD_FILE, "there is no home folder for %.200s: set HOME or XDG_CACHE_HOME", path);
    return gw_path_join(home, path + (path[1] ? 2 : 1), out, err);
}

gw_status gw_cache_home(gw_path *out, gw_error *err)
{
    const char *caches = getenv("XDG_CACHE_HOME");
    return gw_path_expand(caches && *caches ? caches : "~/.cache", out, err);
}

bool gw_make_parents(const gw_path *path, gw_path *failed)
{
    *failed = *path;
    for (char *slash = strchr(failed->text + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (!gw_is_folder(failed->text) && mkdir(failed->text, 0777) != 0 && errno != EEXIST)
            return false;
        *slash = '/';
    }
    return true;
}

static gw_status cannot_write(const gw_path *path, gw_error *err)
{
    char buffer[128];
    return GW_FAIL(err, GW_BAD_FILE, "cannot write %s: %s", path->text, strerror_r(errno, buffer, sizeof buffer));
}

/* The temporary file is the lock too. Its last holder may have renamed or removed it while we waited. */
static gw_status lock_temporary(gw_replacement *r, gw_error *err)
{
    for (;;) {
        struct stat held, named;
        r->descriptor = open(r->temporary.text, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0666);
        if (r->descriptor < 0)
            return cannot_write(&r->target, err);
        const bool locked = flock(r->descriptor, LOCK_EX) == 0 && fstat(r->descriptor, &held) == 0;
        const gw_status status = locked || errno == EINTR ? GW_OK : cannot_write(&r->temporary, err);
        if (locked && lstat(r->temporary.text, &named) == 0 && named.st_ino == held.st_ino)
            return GW_OK;
        (void)close(r->descriptor);
        GW_TRY(status);
    }
}

gw_status gw_replacement_begin(const char *path, gw_replacement *out, gw_error *err)
{
    struct stat existing;
    *out = (gw_replacement){0};
    /* A link stays, and the file that it names is replaced. */
    if (!realpath(path, out->target.text))
        GW_TRY(gw_path_join(path, "", &out->target, err));
    if (stat(out->target.text, &existing) == 0 && !S_ISREG(existing.st_mode))
        return GW_FAIL(err, GW_BAD_FILE, "cannot write %s: it is not a regular file", path);
    if (access(out->target.text, W_OK) != 0 && errno != ENOENT)
        return cannot_write(&out->target, err);
    if (!gw_make_parents(&out->target, &out->temporary))
        return cannot_write(&out->temporary, err);
    if ((size_t)snprintf(out->temporary.text, GW_PATH_BYTES, "%s.godwit-new", out->target.text) >= GW_PATH_BYTES)
        return GW_FAIL(err, GW_BAD_FILE, "cannot write %.200s: the path is too long", path);
    return lock_temporary(out, err);
}

gw_status gw_replacement_commit(gw_replacement *replacement, const char *bytes, size_t size, gw_error *err)
{
    const int descriptor = replacement->descriptor;
    struct stat existing;
    if (stat(replacement->target.text, &existing) == 0)
        (void)fchmod(descriptor, existing.st_mode & 0777);
    if (ftruncate(descriptor, 0) != 0)
        return cannot_write(&replacement->target, err);
    for (size_t done = 0; done < size;) {
        const ssize_t count = write(descriptor, bytes + done, size - done);
        if (count < 0 && errno != EINTR)
            return cannot_write(&replacement->target, err);
        done += count < 0 ? 0 : (size_t)count;
    }
    if ((fsync(descriptor) != 0 && errno != EINVAL) ||
        rename(replacement->temporary.text, replacement->target.text) != 0)
        return cannot_write(&replacement->target, err);
    replacement->committed = true;
    return GW_OK;
}

void gw_replacement_end(gw_replacement *replacement)
{
    if (!replacement->committed)
        (void)unlink(replacement->temporary.text);
    (void)close(replacement->descriptor);
}
