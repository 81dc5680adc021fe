/* Each exported function forwards to the method of the same name in library.py. Every argument goes as a number,
 * so Python checks each handle, pointer and length before it reads anything. */
#include "runtime.h"

#define N(argument) ((unsigned long long)(uintptr_t)(argument))
#define NAME (__func__ + sizeof "ingle_" - 1)
#define CALL(...) call(NULL, NAME, __VA_ARGS__)
#define FETCH(output, ...) \
    ((output) ? call(output, NAME, __VA_ARGS__) : fail(INGLE_INVALID_ARGUMENT, #output " is null", NULL))
#define GENERATE(handle) \
    call(result, NAME, "(KKKKKK)", N(handle), N(request_json), N(callback), N(user_data), N(cancel), N(result))

uint32_t ingle_abi_version(void) { return INGLE_ABI_VERSION; }

ingle_status ingle_result_json(ingle_result *result, const char **json) { return FETCH(json, "(K)", N(result)); }
ingle_status ingle_result_free(ingle_result *result) { return CALL("(K)", N(result)); }

ingle_status ingle_result_copy(ingle_result *result, char *buffer, size_t *size) {
    return FETCH(size, "(KKK)", N(result), N(buffer), N(buffer ? *size : 0));
}

ingle_status ingle_model_create(ingle_model **model) { return FETCH(model, "()"); }
ingle_status ingle_model_destroy(ingle_model *model) { return CALL("(K)", N(model)); }
ingle_status ingle_model_warm(ingle_model *model) { return CALL("(K)", N(model)); }
ingle_status ingle_model_activate(ingle_model *model) { return CALL("(K)", N(model)); }
ingle_status ingle_model_deactivate(ingle_model *model) { return CALL("(K)", N(model)); }
ingle_status ingle_model_unload(ingle_model *model) { return CALL("(K)", N(model)); }
ingle_status ingle_model_info(ingle_model *model, ingle_result **result) { return FETCH(result, "(K)", N(model)); }

ingle_status ingle_model_load(ingle_model *model, const char *config_json) {
    return CALL("(KK)", N(model), N(config_json));
}

ingle_state ingle_model_state(ingle_model *model) {
    size_t state = INGLE_STATE_COLD;
    if (model) call(&state, NAME, "(K)", N(model));
    return (ingle_state)state;
}

ingle_status ingle_model_get_options(ingle_model *model, ingle_result **result) {
    return FETCH(result, "(K)", N(model));
}

ingle_status ingle_model_set_options(ingle_model *model, const char *options_json) {
    return CALL("(KK)", N(model), N(options_json));
}

ingle_status ingle_count_tokens(ingle_model *model, const char *text, size_t length, size_t *count) {
    return FETCH(count, "(KKK)", N(model), N(text), N(length));
}

ingle_status ingle_count_chat_tokens(ingle_model *model, const char *request_json, size_t *count) {
    return FETCH(count, "(KK)", N(model), N(request_json));
}

ingle_status ingle_tokenize(ingle_model *model, const char *text, size_t length, const char *options_json,
                            ingle_result **result) {
    return FETCH(result, "(KKKK)", N(model), N(text), N(length), N(options_json));
}

ingle_status ingle_detokenize(ingle_model *model, const char *tokens_json, ingle_result **result) {
    return FETCH(result, "(KK)", N(model), N(tokens_json));
}

ingle_status ingle_cancel_create(ingle_cancel **cancel) { return FETCH(cancel, "()"); }
ingle_status ingle_cancel_set(ingle_cancel *cancel) { return CALL("(K)", N(cancel)); }
ingle_status ingle_cancel_destroy(ingle_cancel *cancel) { return CALL("(K)", N(cancel)); }

ingle_status ingle_chat(ingle_model *model, const char *request_json, ingle_callback callback, void *user_data,
                        ingle_cancel *cancel, ingle_result **result) {
    return GENERATE(model);
}

ingle_status ingle_complete(ingle_model *model, const char *request_json, ingle_callback callback, void *user_data,
                            ingle_cancel *cancel, ingle_result **result) {
    return GENERATE(model);
}

ingle_status ingle_embed(ingle_model *model, const char *request_json, ingle_result **result) {
    return FETCH(result, "(KK)", N(model), N(request_json));
}

ingle_status ingle_session_start(ingle_model *model, const char *options_json, ingle_session **session) {
    return FETCH(session, "(KK)", N(model), N(options_json));
}

ingle_status ingle_session_chat(ingle_session *session, const char *request_json, ingle_callback callback,
                                void *user_data, ingle_cancel *cancel, ingle_result **result) {
    return GENERATE(session);
}

ingle_status ingle_session_messages(ingle_session *session, ingle_result **result) {
    return FETCH(result, "(K)", N(session));
}

ingle_status ingle_session_save(ingle_session *session, const char *path) { return CALL("(KK)", N(session), N(path)); }
ingle_status ingle_session_finish(ingle_session *session) { return CALL("(K)", N(session)); }

ingle_status ingle_session_restore(ingle_session *session, const char *path) {
    return CALL("(KK)", N(session), N(path));
}

ingle_status ingle_log_level(const char *level) { return CALL("(K)", N(level)); }
ingle_status ingle_log_to_file(const char *path) { return CALL("(K)", N(path)); }
ingle_status ingle_log_silence(void) { return CALL("()"); }
