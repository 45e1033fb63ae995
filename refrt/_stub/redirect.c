/* Makes glibc's loader open refrt's library wherever a program asks for onnxruntime's. See rtld-audit(7).
 *
 * LD_LIBRARY_PATH would lose to an RPATH, and LD_PRELOAD to a dlopen by path. This is loaded into every process of
 * the program, so it does without the C library.
 */
#define _GNU_SOURCE
#include <link.h>

#include "settings.h"

#define EXPORTED __attribute__((visibility("default")))

/* What follows the prefix, or the text itself. */
static const char* after(const char* text, const char* prefix) {
  const char* rest = text;
  while (*prefix) {
    if (*rest++ != *prefix++) return text;
  }
  return rest;
}

/* [lib]onnxruntime[-HASH].so[.VERSION], where the hash is what auditwheel adds to a library within a wheel. */
static int is_onnxruntime(const char* name) {
  name = after(name, "lib");
  const char* rest = after(name, "onnxruntime");
  if (rest == name) return 0;
  if (*rest == '-') {
    do rest++;
    while ((*rest >= '0' && *rest <= '9') || (*rest >= 'a' && *rest <= 'f'));
  }
  return after(rest, ".so") != rest;
}

EXPORTED unsigned la_version(unsigned version) { return version < LAV_CURRENT ? version : LAV_CURRENT; }

EXPORTED char* la_objsearch(const char* path, uintptr_t* cookie, unsigned stage) {
  const char* name = path;
  for (const char* letter = path; *letter; letter++) {
    if (*letter == '/') name = letter + 1;
  }
  /* A bare name is replaced only once a folder is tried. The library then goes by that name, as symbol versions need. */
  return (char*)(name != path && is_onnxruntime(name) ? LIBRARY : path);
}
