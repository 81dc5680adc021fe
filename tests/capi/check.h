/* What the C tests share. Each is run as `program CONFIG_JSON` and prints nothing unless it fails. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <ingle.h>

/* JSON without the backslashes. */
#define JSON(...) #__VA_ARGS__

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(EXIT_FAILURE)))
#define GIVES(expected, call) gives(__LINE__, #call, expected, call)
#define OK(call) GIVES(INGLE_OK, call)

static inline void gives(int line, const char *call, ingle_status expected, ingle_status actual) {
    if (actual == expected && (actual == INGLE_OK || *ingle_last_error())) return;
    fprintf(stderr, "line %d: %s gave %d, not %d: %s\n", line, call, actual, expected, ingle_last_error());
    exit(EXIT_FAILURE);
}

static inline ingle_model *load(const char *config) {
    ingle_model *model;
    OK(ingle_model_create(&model));
    OK(ingle_model_load(model, config));
    return model;
}

/* Frees the result, and returns its document in a buffer that lasts until this thread's next use. */
static inline const char *document(ingle_result *result) {
    static _Thread_local char buffer[1 << 18];
    size_t size = sizeof buffer;
    OK(ingle_result_copy(result, buffer, &size));
    OK(ingle_result_free(result));
    return buffer;
}

/* The value of the first integer field of this name. */
static inline long number(const char *json, const char *name) {
    const char *field = strstr(json, name);
    CHECK(field);
    return atol(strchr(field, ':') + 1);
}
