/* Usage: capi CONFIG_JSON REQUEST_JSON. For each line of input, streams the request and prints the seconds it took. */
#include <stdio.h>
#include <time.h>

#include <ingle.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static ingle_flow ignore(void *user_data, ingle_event event, const char *text, size_t length, uint32_t choice) {
    return INGLE_FLOW_CONTINUE;
}

int main(int argc, char **argv) {
    ingle_model *model;
    int failed = argc != 3 || ingle_model_create(&model) || ingle_model_load(model, argv[1]);
    while (!failed && getchar() != EOF) {
        double start = now();
        failed = ingle_complete(model, argv[2], ignore, NULL, NULL, NULL);
        if (!failed) printf("%f\n", now() - start);
        fflush(stdout);
    }
    if (failed) fprintf(stderr, "%s\n", ingle_last_error());
    return failed;
}
