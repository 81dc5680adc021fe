/* Eight threads race to make the first call, then generate while a ninth cancels, unloads and destroys. */
#include "check.h"

#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

enum { THREADS = 8 };

static ingle_model *_Atomic model;
static ingle_cancel *tokens[THREADS];
static atomic_int streaming[2];
static pthread_barrier_t together;

#define ENDLESS JSON({"prompt": "1, 2,", "ignore_eos": true})

static ingle_flow announce(void *round, ingle_event event, const char *text, size_t length, uint32_t choice) {
    (void)event, (void)text, (void)length, (void)choice;
    int *unannounced = round;
    if (*unannounced >= 0) streaming[*unannounced]++;
    *unannounced = -1;
    CHECK(ingle_model_state(NULL) == INGLE_STATE_COLD);
    return INGLE_FLOW_CONTINUE;
}

static void *work(void *argument) {
    ingle_cancel **token = argument;
    ingle_result *result;
    pthread_barrier_wait(&together);
    OK(ingle_cancel_create(token)); /* all race to start Python */
    char own_mistake[32];
    sprintf(own_mistake, "level%d", (int)(token - tokens));
    GIVES(INGLE_INVALID_REQUEST, ingle_log_level(own_mistake));
    pthread_barrier_wait(&together);
    CHECK(strstr(ingle_last_error(), own_mistake));
    pthread_barrier_wait(&together);

    for (int round = 0; round < 2; round++) { /* ended by the token, and then by the unloading */
        int unannounced = round;
        GIVES(INGLE_CANCELLED, ingle_complete(model, ENDLESS, announce, &unannounced, round ? NULL : *token, &result));
        CHECK(number(document(result), "completion_tokens") > 0);
    }
    for (ingle_status status = INGLE_OK; status != INGLE_INVALID_HANDLE; usleep(1000)) {
        status = ingle_chat(model, JSON({"messages": "Hi", "max_tokens": 2}), NULL, NULL, NULL, &result);
        if (status != INGLE_OK && status != INGLE_CANCELLED && status != INGLE_INVALID_HANDLE)
            GIVES(INGLE_INVALID_STATE, status);
        if (result) OK(ingle_result_free(result));
    }
    return NULL;
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    pthread_t threads[THREADS];
    pthread_barrier_init(&together, NULL, THREADS + 1);
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, work, &tokens[i]);
    pthread_barrier_wait(&together);
    pthread_barrier_wait(&together);
    CHECK(!*ingle_last_error());
    model = load(argv[1]);
    pthread_barrier_wait(&together);

    while (streaming[0] < THREADS) usleep(1000); /* none has ended, so they are sharing steps */
    for (int i = 0; i < THREADS; i++) OK(ingle_cancel_set(tokens[i]));
    while (streaming[1] < THREADS) usleep(1000);
    OK(ingle_model_unload(model));
    OK(ingle_model_warm(model));
    for (int i = 0; i < 5; i++) {
        OK(ingle_model_activate(model));
        usleep(40000 * i);
        OK(i < 4 ? ingle_model_deactivate(model) : ingle_model_destroy(model));
    }
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}
