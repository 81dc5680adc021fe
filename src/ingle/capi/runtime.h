/* The one way from C into Python. Private to the library. */
#include "ingle.h"

#pragma GCC visibility push(hidden)

/* Records this thread's last error, as "message: detail" if there is a detail, and returns `status`. */
ingle_status fail(ingle_status status, const char *message, const char *detail);

/* Calls the method `name` of ingle.capi.library.Library with the tuple that Py_BuildValue makes of `format`.
 * `output` is null, or is given the method's number: a handle, an address or a size. */
ingle_status call(void *output, const char *name, const char *format, ...);

#pragma GCC visibility pop
