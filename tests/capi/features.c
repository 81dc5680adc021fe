/* Every function, used as the header describes. It writes files in the current folder. */
#include "check.h"

#include <pthread.h>
#include <unistd.h>

#define FRANCE JSON({"messages": "What is the capital of France?"})
#define ENDLESS JSON({"messages": "Count.", "ignore_eos": true, "max_tokens": 1500})

static ingle_result *result;

typedef struct {
    pthread_t thread;
    int calls, last_call; /* after `last_call` calls it returns `flow` */
    ingle_flow flow;
    useconds_t delay;
    ingle_event event;
    uint32_t choices; /* a bit for each */
    char text[4096];
} Listener;

static ingle_flow listen(void *user_data, ingle_event event, const char *text, size_t length, uint32_t choice) {
    Listener *listener = user_data;
    CHECK(pthread_equal(listener->thread, pthread_self()) && length && strlen(text) == length);
    strncat(listener->text, text, sizeof listener->text - strlen(listener->text) - 1);
    listener->event = event;
    listener->choices |= 1u << choice;
    usleep(listener->delay);
    return ++listener->calls == listener->last_call ? listener->flow : INGLE_FLOW_CONTINUE;
}

static void states_and_options(ingle_model *model) {
    size_t warm_count, cold_count;
    CHECK(ingle_model_state(model) == INGLE_STATE_ACTIVE);
    OK(ingle_model_deactivate(model));
    CHECK(ingle_model_state(model) == INGLE_STATE_WARM);
    GIVES(INGLE_INVALID_STATE, ingle_chat(model, FRANCE, NULL, NULL, NULL, &result));
    OK(ingle_count_chat_tokens(model, FRANCE, &warm_count));
    OK(ingle_model_unload(model));
    CHECK(ingle_model_state(model) == INGLE_STATE_COLD);
    OK(ingle_count_chat_tokens(model, FRANCE, &cold_count));
    GIVES(INGLE_INVALID_STATE, ingle_model_activate(model));
    OK(ingle_model_warm(model));
    OK(ingle_model_activate(model));

    OK(ingle_model_set_options(model, JSON({"temperature": 0})));
    OK(ingle_model_set_options(model, JSON({"max_tokens": 12})));
    OK(ingle_model_get_options(model, &result));
    const char *options = document(result);
    CHECK(strstr(options, "\"temperature\": 0.0") && number(options, "max_tokens") == 12);
    OK(ingle_model_set_options(model, options));

    OK(ingle_chat(model, FRANCE, NULL, NULL, NULL, &result));
    const char *reply = document(result);
    CHECK(strstr(reply, "Paris") && strstr(reply, "time_to_first_token"));
    CHECK(number(reply, "prompt_tokens") == (long)warm_count && warm_count == cold_count);
}

static void results(ingle_model *model) {
    const char *json;
    size_t size = 0;
    OK(ingle_model_info(model, &result));
    OK(ingle_result_json(result, &json));
    CHECK(strstr(json, "\"architecture\": \"llama\""));
    OK(ingle_result_copy(result, NULL, &size));
    CHECK(size == strlen(json) + 1);
    char *buffer = calloc(size, 1);
    size--;
    GIVES(INGLE_OUT_OF_BOUNDS, ingle_result_copy(result, buffer, &size));
    CHECK(size == strlen(json) + 1 && !*buffer);
    OK(ingle_result_copy(result, buffer, &size));
    CHECK(!strcmp(buffer, json));
    OK(ingle_result_free(result));
    free(buffer);
}

static void tokens(ingle_model *model) {
    size_t count;
    OK(ingle_count_tokens(model, "Hello world, and more", 11, &count));
    CHECK(count == 2);
    OK(ingle_tokenize(model, "<|im_end|>", 10, JSON({"special": "all"}), &result));
    CHECK(!strcmp(document(result), JSON({"token_ids": [2]})));
    CHECK(ingle_tokenize(model, "\x04", 1, NULL, &result) == INGLE_INVALID_REQUEST);
    OK(ingle_tokenize(model, "\x04", 1, JSON({"strict": false}), &result));
    CHECK(!strcmp(document(result), JSON({"token_ids": []})));
    OK(ingle_tokenize(model, "a\0\xf0\x9f\x8c\xb5", 6, NULL, &result));
    OK(ingle_detokenize(model, document(result), &result));
    CHECK(!strcmp(document(result), "{\"text\": \"a\\u0000\xf0\x9f\x8c\xb5\"}"));
    OK(ingle_embed(model, JSON({"texts": ["one", "two"]}), &result));
    CHECK(strstr(document(result), "], ["));
}

static void streaming(ingle_model *model) {
    Listener whole = {.thread = pthread_self()}, cactus = whole, both = whole, tool = whole, rude = whole;
    OK(ingle_complete(model, JSON({"prompt": "1, 2, 3, 4,", "max_tokens": 4}), listen, &whole, NULL, &result));
    CHECK(!strcmp(whole.text, " 5, "));
    CHECK(strstr(document(result), whole.text));

    /* Its bytes come in several tokens, and reach the callback together. */
    OK(ingle_complete(model, "{\"prompt\": \"A\", \"regex\": \"\xf0\x9f\x8c\xb5\"}", listen, &cactus, NULL, NULL));
    CHECK(cactus.calls == 1 && !strcmp(cactus.text, "\xf0\x9f\x8c\xb5"));

    OK(ingle_complete(model, JSON({"prompt": "1, 2,", "n": 2, "max_tokens": 2}), listen, &both, NULL, NULL));
    CHECK(both.choices == 3);

    const char *request = JSON({"messages": "Ring.", "max_tokens": 60, "tool_choice": "required",
                                "parallel_tool_calls": false, "tools": [{"name": "ring", "parameters":
                                {"type": "object", "properties": {}, "additionalProperties": false}}]});
    OK(ingle_chat(model, request, listen, &tool, NULL, &result));
    CHECK(tool.event == INGLE_EVENT_TOOL_CALL && strstr(tool.text, "\"name\": \"ring\""));
    CHECK(strstr(document(result), "\"finish_reason\": \"tool_calls\""));

    rude.last_call = 1;
    rude.flow = (ingle_flow)7;
    GIVES(INGLE_INVALID_ARGUMENT, ingle_chat(model, ENDLESS, listen, &rude, NULL, NULL));
}

static void *set_soon(void *token) {
    usleep(100000);
    OK(ingle_cancel_set(token));
    return NULL;
}

static void ending_early(ingle_model *model) {
    static char request[8000] = "{\"ignore_eos\": true, \"max_tokens\": 400, \"prompt\": \"";
    for (int i = 0; i < 1500; i++) strcat(request, " and");
    strcat(request, "\"}");
    ingle_cancel *token;
    pthread_t setter;
    OK(ingle_cancel_create(&token));
    pthread_create(&setter, NULL, set_soon, token);
    GIVES(INGLE_CANCELLED, ingle_complete(model, request, NULL, NULL, token, &result));
    CHECK(number(document(result), "completion_tokens") < 400);
    pthread_join(setter, NULL);

    GIVES(INGLE_CANCELLED, ingle_chat(model, FRANCE, NULL, NULL, token, &result));
    CHECK(strstr(document(result), "\"finish_reason\": \"cancelled\""));
    OK(ingle_cancel_destroy(token));

    const char *late = JSON({"prompt": "1, 2,", "ignore_eos": true, "max_tokens": 1900, "timeout": 0.05});
    GIVES(INGLE_TIMEOUT, ingle_complete(model, late, NULL, NULL, NULL, &result));
    CHECK(number(document(result), "prompt_tokens") > 0);
}

static int turns(ingle_session *session) {
    int count = 0;
    OK(ingle_session_messages(session, &result));
    for (const char *at = document(result); (at = strstr(at, "\"role\": \"assistant\"")); at++) count++;
    return count;
}

static void sessions(ingle_model *model) {
    ingle_session *session, *copy;
    Listener stopping = {.thread = pthread_self(), .last_call = 2, .flow = INGLE_FLOW_STOP};
    Listener cancelling = {.thread = pthread_self(), .last_call = 2, .flow = INGLE_FLOW_CANCEL};
    Listener slow = {.thread = pthread_self(), .last_call = 1, .flow = INGLE_FLOW_CANCEL, .delay = 300000};
    OK(ingle_session_start(model, JSON({"system": "Be brief."}), &session));
    OK(ingle_session_chat(session, ENDLESS, listen, &stopping, NULL, &result));
    CHECK(strstr(document(result), "\"finish_reason\": \"stop\"") && stopping.calls == 2 && turns(session) == 1);
    GIVES(INGLE_CANCELLED, ingle_session_chat(session, ENDLESS, listen, &cancelling, NULL, &result));
    CHECK(number(document(result), "completion_tokens") >= 2 && cancelling.calls == 2 && turns(session) == 1);
    /* Generation ends while this callback is still making up its mind. */
    GIVES(INGLE_CANCELLED, ingle_session_chat(session, JSON({"messages": "Hi", "max_tokens": 2}), listen, &slow, 0, 0));
    CHECK(turns(session) == 1);

    OK(ingle_session_save(session, "session"));
    OK(ingle_session_finish(session));
    OK(ingle_session_start(model, NULL, &copy));
    GIVES(INGLE_MODEL_FILE, ingle_session_restore(copy, "absent"));
    OK(ingle_session_restore(copy, "session"));
    OK(ingle_session_chat(copy, FRANCE, NULL, NULL, NULL, &result));
    CHECK(number(document(result), "cached_tokens") > 0 && turns(copy) == 2);
    OK(ingle_session_finish(copy));
}

static long log_size_after_activating(ingle_model *model) {
    OK(ingle_model_deactivate(model));
    OK(ingle_model_activate(model));
    FILE *file = fopen("log", "r");
    fseek(file, 0, SEEK_END);
    long size = ftell(file);
    fclose(file);
    return size;
}

static void logging(ingle_model *model) {
    OK(ingle_log_to_file("log"));
    CHECK(log_size_after_activating(model) == 0);
    OK(ingle_log_level("info"));
    long first = log_size_after_activating(model);
    OK(ingle_log_to_file("./log"));
    GIVES(INGLE_INVALID_STATE, ingle_log_to_file("other"));
    long second = log_size_after_activating(model);
    OK(ingle_log_silence());
    CHECK(0 < first && first < second && log_size_after_activating(model) == second);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    ingle_model *model = load(argv[1]);
    states_and_options(model);
    results(model);
    tokens(model);
    streaming(model);
    ending_early(model);
    sessions(model);
    logging(model);
    OK(ingle_model_destroy(model));
}
