/* Null, stale, wrong-kind and malformed arguments, to every function. */
#include "check.h"

#define ASK JSON({"messages": "Hi", "max_tokens": 2})
#define BAD(call) GIVES(INGLE_INVALID_ARGUMENT, call)
#define STALE(call) GIVES(INGLE_INVALID_HANDLE, call)
/* A failed call clears its output. */
#define STALE_RESULT(call) (result = (void *)&result, STALE(call), CHECK(!result))

static ingle_result *result;
static ingle_session *session;
static size_t size;

static void not_a_model(void *handle) {
    CHECK(ingle_model_state(handle) == INGLE_STATE_COLD);
    STALE(ingle_model_load(handle, "{}"));
    STALE(ingle_model_warm(handle));
    STALE(ingle_model_activate(handle));
    STALE(ingle_model_deactivate(handle));
    STALE(ingle_model_unload(handle));
    STALE(ingle_model_destroy(handle));
    STALE(ingle_model_set_options(handle, "{}"));
    STALE(ingle_count_tokens(handle, "a", 1, &size));
    STALE(ingle_count_chat_tokens(handle, ASK, &size));
    STALE(ingle_session_start(handle, NULL, &session));
    STALE_RESULT(ingle_model_info(handle, &result));
    STALE_RESULT(ingle_model_get_options(handle, &result));
    STALE_RESULT(ingle_tokenize(handle, "a", 1, NULL, &result));
    STALE_RESULT(ingle_detokenize(handle, "{}", &result));
    STALE_RESULT(ingle_chat(handle, ASK, NULL, NULL, NULL, &result));
    STALE_RESULT(ingle_complete(handle, ASK, NULL, NULL, NULL, &result));
    STALE_RESULT(ingle_embed(handle, "{}", &result));
}

static void not_a_session(void *handle) {
    STALE_RESULT(ingle_session_chat(handle, ASK, NULL, NULL, NULL, &result));
    STALE_RESULT(ingle_session_messages(handle, &result));
    STALE(ingle_session_save(handle, "unused"));
    STALE(ingle_session_restore(handle, "unused"));
    STALE(ingle_session_finish(handle));
}

static void not_a_result(void *handle) {
    const char *json;
    STALE(ingle_result_json(handle, &json));
    STALE(ingle_result_copy(handle, NULL, &size));
    STALE(ingle_result_free(handle));
}

static void not_a_token(void *handle, ingle_model *model) {
    STALE(ingle_cancel_set(handle));
    STALE(ingle_cancel_destroy(handle));
    if (handle) STALE_RESULT(ingle_chat(model, ASK, NULL, NULL, handle, &result));
}

static void bad_json(const char *json, ingle_model *model, ingle_session *live) {
    BAD(ingle_model_load(model, json));
    BAD(ingle_model_set_options(model, json));
    BAD(ingle_count_chat_tokens(model, json, &size));
    BAD(ingle_detokenize(model, json, &result));
    BAD(ingle_chat(model, json, NULL, NULL, NULL, &result));
    BAD(ingle_complete(model, json, NULL, NULL, NULL, &result));
    BAD(ingle_embed(model, json, &result));
    BAD(ingle_session_chat(live, json, NULL, NULL, NULL, &result));
    if (!json) return;
    BAD(ingle_tokenize(model, "a", 1, json, &result));
    BAD(ingle_session_start(model, json, &session));
}

static void bad_text(const char *text, ingle_model *model, ingle_session *live) {
    BAD(ingle_count_tokens(model, text, 2, &size));
    BAD(ingle_tokenize(model, text, 2, NULL, &result));
    BAD(ingle_session_save(live, text));
    BAD(ingle_session_restore(live, text));
    BAD(ingle_log_level(text));
    BAD(ingle_log_to_file(text));
}

static void null_outputs(ingle_model *model, ingle_session *live, ingle_result *info) {
    BAD(ingle_result_json(info, NULL));
    BAD(ingle_result_copy(info, (char *)&size, NULL));
    BAD(ingle_model_create(NULL));
    BAD(ingle_cancel_create(NULL));
    BAD(ingle_model_info(model, NULL));
    BAD(ingle_model_get_options(model, NULL));
    BAD(ingle_count_tokens(model, "a", 1, NULL));
    BAD(ingle_count_chat_tokens(model, ASK, NULL));
    BAD(ingle_tokenize(model, "a", 1, NULL, NULL));
    BAD(ingle_detokenize(model, "{}", NULL));
    BAD(ingle_chat(model, ASK, NULL, NULL, NULL, NULL));
    BAD(ingle_complete(model, ASK, NULL, NULL, NULL, NULL));
    BAD(ingle_embed(model, "{}", NULL));
    BAD(ingle_session_start(model, NULL, NULL));
    BAD(ingle_session_chat(live, ASK, NULL, NULL, NULL, NULL));
    BAD(ingle_session_messages(live, NULL));
}

static void wrong_requests(ingle_model *model) {
    const char *requests[] = {
        "{}",
        JSON({"messages": 3}),
        JSON({"messages": [3]}),
        JSON({"messages": "Hi", "temprature": 1}),
        JSON({"messages": "Hi", "self": 1}),
        JSON({"messages": "Hi", "max_tokens": "many"}),
        JSON({"messages": "Hi", "tools": [3]}),
        "{\"messages\": \"\\ud800\"}",
    };
    for (size_t i = 0; i < sizeof requests / sizeof *requests; i++) {
        GIVES(INGLE_INVALID_REQUEST, ingle_chat(model, requests[i], NULL, NULL, NULL, &result));
        GIVES(INGLE_INVALID_REQUEST, ingle_count_chat_tokens(model, requests[i], &size));
    }
    GIVES(INGLE_INVALID_REQUEST, ingle_complete(model, JSON({"prompt": [99999999]}), NULL, NULL, NULL, &result));
    GIVES(INGLE_INVALID_REQUEST, ingle_complete(model, JSON({"prompt": {"a": 1}}), NULL, NULL, NULL, &result));
    GIVES(INGLE_INVALID_REQUEST, ingle_detokenize(model, JSON({"token_ids": [-1]}), &result));
    GIVES(INGLE_INVALID_REQUEST, ingle_tokenize(model, "a", 1, JSON({"special": "some"}), &result));
    GIVES(INGLE_INVALID_REQUEST, ingle_tokenize(model, "a", 1, JSON({"other": 1}), &result));
    GIVES(INGLE_INVALID_REQUEST, ingle_embed(model, JSON({"texts": 1}), &result));
    GIVES(INGLE_INVALID_REQUEST, ingle_session_start(model, JSON({"system": 1}), &session));
    GIVES(INGLE_INVALID_REQUEST, ingle_log_level("loud"));
    GIVES(INGLE_GRAMMAR, ingle_chat(model, JSON({"messages": "Hi", "regex": "("}), NULL, NULL, NULL, &result));
    BAD(ingle_count_tokens(model, "a", (size_t)-1, &size));
}

static void without_a_model(void) {
    ingle_model *empty;
    OK(ingle_model_create(&empty));
    OK(ingle_model_unload(empty));
    GIVES(INGLE_INVALID_STATE, ingle_model_activate(empty));
    GIVES(INGLE_INVALID_STATE, ingle_chat(empty, ASK, NULL, NULL, NULL, &result));
    GIVES(INGLE_INVALID_REQUEST, ingle_model_load(empty, "{}"));
    GIVES(INGLE_INVALID_REQUEST, ingle_model_load(empty, JSON({"source": "./absent.gguf", "thraeds": 1})));
    GIVES(INGLE_MODEL_FILE, ingle_model_load(empty, JSON({"source": "./absent.gguf"})));
    CHECK(strstr(ingle_last_error(), "absent.gguf"));
    CHECK(ingle_model_state(empty) == INGLE_STATE_COLD);
    OK(ingle_model_destroy(empty));
}

int main(int argc, char **argv) {
    CHECK(argc == 2 && ingle_abi_version() == INGLE_ABI_VERSION && !*ingle_last_error());
    without_a_model();

    enum { MODEL, SESSION, RESULT, TOKEN, KINDS };
    void *handles[2 * KINDS + 2] = {[2 * KINDS] = NULL, &size}; /* live ones, destroyed ones, and two that never were */
    ingle_model *model = handles[MODEL] = load(argv[1]);
    OK(ingle_model_create((ingle_model **)&handles[KINDS + MODEL]));
    for (int group = 0; group <= KINDS; group += KINDS) {
        OK(ingle_session_start(model, NULL, (ingle_session **)&handles[group + SESSION]));
        OK(ingle_model_info(model, (ingle_result **)&handles[group + RESULT]));
        OK(ingle_cancel_create((ingle_cancel **)&handles[group + TOKEN]));
    }
    OK(ingle_model_destroy(handles[KINDS + MODEL]));
    OK(ingle_session_finish(handles[KINDS + SESSION]));
    OK(ingle_result_free(handles[KINDS + RESULT]));
    OK(ingle_cancel_destroy(handles[KINDS + TOKEN]));
    for (int i = 0; i < 2 * KINDS + 2; i++) {
        if (i != MODEL) not_a_model(handles[i]);
        if (i != SESSION) not_a_session(handles[i]);
        if (i != RESULT) not_a_result(handles[i]);
        if (i != TOKEN) not_a_token(handles[i], model);
    }

    static char nested[100001];
    const char *malformed[] = {
        NULL, "", "{", "[]", "null", "{} {}", "{\"a\": NaN}", "{\"a\": 1e999}", "{\"a\": \"\xff\"}",
        memset(nested, '[', sizeof nested - 1),
    };
    for (size_t i = 0; i < sizeof malformed / sizeof *malformed; i++) bad_json(malformed[i], model, handles[SESSION]);
    bad_text(NULL, model, handles[SESSION]);
    bad_text("a\xc3", model, handles[SESSION]);
    null_outputs(model, handles[SESSION], handles[RESULT]);
    wrong_requests(model);
    GIVES(INGLE_INVALID_STATE, ingle_model_load(model, argv[1]));

    OK(ingle_session_chat(handles[SESSION], ASK, NULL, NULL, handles[TOKEN], &result));
    CHECK(number(document(result), "completion_tokens") == 2);
    OK(ingle_model_destroy(model));
    GIVES(INGLE_INVALID_STATE, ingle_session_chat(handles[SESSION], ASK, NULL, NULL, NULL, &result));
    OK(ingle_session_finish(handles[SESSION]));
}
