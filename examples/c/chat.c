/* Streams a two-turn conversation.
 *
 *   ingle capi build lib
 *   cc chat.c $(pkg-config --cflags --libs lib/ingle.pc) -o chat
 *   ./chat '{"source": "HuggingFaceTB/SmolLM2-135M-Instruct"}'
 */
#include <stdio.h>
#include <stdlib.h>

#include <ingle.h>

static void check(ingle_status status) {
    if (status == INGLE_OK) return;
    fprintf(stderr, "ingle: %s\n", ingle_last_error());
    exit(EXIT_FAILURE);
}

static ingle_flow print_answer(void *out, ingle_event event, const char *text, size_t length, uint32_t choice) {
    (void)choice;
    if (event == INGLE_EVENT_TEXT) fwrite(text, 1, length, out);
    return fflush(out) == 0 ? INGLE_FLOW_CONTINUE : INGLE_FLOW_CANCEL;
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s CONFIG_JSON\n", argv[0]);
        return EXIT_FAILURE;
    }
    ingle_model *model;
    ingle_session *session;
    check(ingle_model_create(&model));
    check(ingle_model_load(model, argv[1]));
    check(ingle_session_start(model, "{\"temperature\": 0, \"max_tokens\": 24}", &session));

    const char *turns[] = {"{\"messages\": \"What is the capital of France?\"}", "{\"messages\": \"And of Italy?\"}"};
    for (size_t turn = 0; turn < 2; turn++) {
        check(ingle_session_chat(session, turns[turn], print_answer, stdout, NULL, NULL));
        putchar('\n');
    }

    check(ingle_session_finish(session));
    check(ingle_model_destroy(model));
    return EXIT_SUCCESS;
}
