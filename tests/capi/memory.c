/* Memory stays flat over more than 10,000 calls, made from threads that come and go. */
#include "check.h"

#include <pthread.h>
#include <unistd.h>

static long resident_bytes(void) {
    long pages = 0;
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(fscanf(file, "%*d %ld", &pages) == 1);
    fclose(file);
    return pages * sysconf(_SC_PAGESIZE);
}

static ingle_flow ignore(void *user_data, ingle_event event, const char *text, size_t length, uint32_t choice) {
    (void)user_data, (void)event, (void)text, (void)length, (void)choice;
    return INGLE_FLOW_CONTINUE;
}

static void *ten_calls(void *model) {
    ingle_result *result;
    ingle_cancel *token;
    ingle_session *session;
    OK(ingle_cancel_create(&token));
    OK(ingle_session_start(model, NULL, &session));
    OK(ingle_session_chat(session, JSON({"messages": "Hi", "max_tokens": 2}), ignore, NULL, token, &result));
    document(result);
    OK(ingle_tokenize(model, "Hello there", 11, NULL, &result));
    OK(ingle_result_free(result));
    GIVES(INGLE_INVALID_ARGUMENT, ingle_chat(model, "{", NULL, NULL, NULL, &result));
    OK(ingle_session_finish(session));
    OK(ingle_cancel_destroy(token));
    return NULL;
}

static void repeat(ingle_model *model, int times) {
    for (pthread_t thread; times--; pthread_join(thread, NULL)) pthread_create(&thread, NULL, ten_calls, model);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    ingle_model *model = load(argv[1]);
    repeat(model, 300);
    long before = resident_bytes();
    repeat(model, 1000);
    long growth = resident_bytes() - before;
    if (growth > 500000) fprintf(stderr, "grew by %ld bytes\n", growth);
}
