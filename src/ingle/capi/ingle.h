/* ingle: an in-process runtime for GGUF language models. This header is the reference for its C ABI.
 *
 * Write the library with `ingle capi build DIR`, then compile with `pkg-config --cflags --libs DIR/ingle.pc`.
 * There is nothing to set up or shut down: the first call starts a Python interpreter, or joins the process's own.
 *
 * Text     All text is UTF-8. A parameter named *_json is one NUL-terminated JSON object, with the field names of
 *          ingle's Python API. An unknown field is an error. Inputs are copied, and each is limited to 256 MiB.
 * Handles  A handle is a number that is never reused, not an address. One that is null, destroyed or of another
 *          kind gives INGLE_INVALID_HANDLE.
 * Outputs  An output parameter is set to NULL or 0 on failure, but for the partial result of a generation.
 * Errors   After any status but INGLE_OK, ingle_last_error() says why.
 * Threads  Any thread may call any function at any time, also from within a callback. Generations that overlap on
 *          one model are computed together. No function may be called from a signal handler.
 * Host     The library installs no signal handler, changes no locale, and prints only the log that you turn on.
 */
#ifndef INGLE_H
#define INGLE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Rises only when something below changes its meaning. Functions, JSON fields and enum values may be added. */
#define INGLE_ABI_VERSION 1

typedef enum ingle_status {
    INGLE_OK = 0,
    INGLE_CANCELLED = 1,               /* by a cancel token, by the callback, or by deactivating the model */
    INGLE_INVALID_ARGUMENT = 2,        /* a null pointer, or malformed JSON or UTF-8 */
    INGLE_INVALID_HANDLE = 3,          /* null, destroyed, or of another kind */
    INGLE_OUT_OF_BOUNDS = 4,           /* the buffer is too short */
    INGLE_INVALID_REQUEST = 5,         /* a field, option or message is wrong */
    INGLE_CONTEXT_LENGTH_EXCEEDED = 6, /* the input has more tokens than the context holds */
    INGLE_MODEL_FILE = 7,              /* a model or session file is missing or damaged */
    INGLE_UNSUPPORTED_MODEL = 8,       /* the file is sound, but this installation cannot run it */
    INGLE_INVALID_STATE = 9,           /* the model or session is not in a state that allows the call */
    INGLE_TEMPLATE = 10,               /* the chat template is missing, broken, or refuses the conversation */
    INGLE_GRAMMAR = 11,                /* a schema, regex or grammar cannot be enforced */
    INGLE_OUT_OF_MEMORY = 12,
    INGLE_TIMEOUT = 13,                /* the request ran past its "timeout" */
    INGLE_RUNTIME_UNAVAILABLE = 14,    /* Python or the ingle package cannot be started in this process */
    INGLE_INTERNAL = 15                /* a fault in ingle or in the system */
} ingle_status;

typedef struct ingle_model ingle_model;
typedef struct ingle_session ingle_session;
typedef struct ingle_cancel ingle_cancel;
typedef struct ingle_result ingle_result;

/* The library's INGLE_ABI_VERSION. It does not start Python. */
uint32_t ingle_abi_version(void);

/* The message of this thread's latest failed call, or "". Valid until the thread's next failure. Never null. */
const char *ingle_last_error(void);

/* ---- Results: JSON documents that the library holds until you free them ---- */

/* Points *json at the NUL-terminated document, which is valid until the result is freed. */
ingle_status ingle_result_json(ingle_result *result, const char **json);

/* Copies the document and its NUL. *size is the room in the buffer on entry, and the room needed on return.
 * A null buffer only asks for the size. A short one gives INGLE_OUT_OF_BOUNDS and is left untouched. */
ingle_status ingle_result_copy(ingle_result *result, char *buffer, size_t *size);

ingle_status ingle_result_free(ingle_result *result);

/* ---- Models ---- */

typedef enum ingle_state {
    INGLE_STATE_COLD = 0,  /* on disk */
    INGLE_STATE_WARM = 1,  /* the weights are in memory */
    INGLE_STATE_ACTIVE = 2 /* it also has a KV cache and threads, and can generate */
} ingle_state;

/* A cold handle with no model yet. */
ingle_status ingle_model_create(ingle_model **model);

/* Unloads the model and ends the handle. Its sessions can then only be read and finished. */
ingle_status ingle_model_destroy(ingle_model *model);

/* Gives a cold handle its model, in place of any that it had.
 *   {"source": "model.gguf", "context_length": 4096, "threads": 4}
 * "source" is a GGUF file, a folder, or "owner/repo[:QUANT]" on the Hugging Face hub. "state" is the one to end in:
 * "cold", "warm" or "active" (the default). The other fields are those of ingle.load. */
ingle_status ingle_model_load(ingle_model *model, const char *config_json);

/* Repeating one of these four does nothing. The last two first end running generations as cancelled. */
ingle_status ingle_model_warm(ingle_model *model);       /* cold to warm */
ingle_status ingle_model_activate(ingle_model *model);   /* warm to active; INGLE_INVALID_STATE when cold */
ingle_status ingle_model_deactivate(ingle_model *model); /* active to warm */
ingle_status ingle_model_unload(ingle_model *model);     /* any state to cold */

/* Cold for a handle that is null or not valid. */
ingle_state ingle_model_state(ingle_model *model);

/* {"architecture": "llama", "context_length": 8192, "backend": "native", ...} */
ingle_status ingle_model_info(ingle_model *model, ingle_result **result);

/* The options that apply where a request gives none: {"temperature": 0.7, "max_tokens": null, ...}.
 * Setting changes only the fields that it names. */
ingle_status ingle_model_get_options(ingle_model *model, ingle_result **result);
ingle_status ingle_model_set_options(ingle_model *model, const char *options_json);

/* ---- Tokens: these work in any state once the handle has a model. `text` may hold NULs and needs none ---- */

/* The length of the prompt that ingle_complete or ingle_chat would use. */
ingle_status ingle_count_tokens(ingle_model *model, const char *text, size_t length, size_t *count);
ingle_status ingle_count_chat_tokens(ingle_model *model, const char *request_json, size_t *count);

/* Gives {"token_ids": [...]}. options_json is null, or has "add_special" (false) and "special": which special
 * tokens are recognised in the text, of "none", "user_defined" (the default) and "all". A byte that has no token is
 * INGLE_INVALID_REQUEST, unless "strict" (true) is false, which leaves it out. */
ingle_status ingle_tokenize(ingle_model *model, const char *text, size_t length, const char *options_json,
                            ingle_result **result);

/* From {"token_ids": [...]} to {"text": "..."}. */
ingle_status ingle_detokenize(ingle_model *model, const char *tokens_json, ingle_result **result);

/* ---- Cancel tokens ---- */

ingle_status ingle_cancel_create(ingle_cancel **cancel);

/* Cancels every call that has been or will be given this token, in prefill too. A token stays set. */
ingle_status ingle_cancel_set(ingle_cancel *cancel);

/* Calls that are running with the token go on. */
ingle_status ingle_cancel_destroy(ingle_cancel *cancel);

/* ---- Generation ---- */

typedef enum ingle_event {
    INGLE_EVENT_TEXT = 0,      /* a piece of the answer */
    INGLE_EVENT_REASONING = 1, /* a piece of the reasoning before it */
    INGLE_EVENT_TOOL_CALL = 2  /* a whole call: {"id": "...", "name": "...", "arguments": {...}} */
} ingle_event;

typedef enum ingle_flow {
    INGLE_FLOW_CONTINUE = 0,
    INGLE_FLOW_STOP = 1,  /* end with INGLE_OK; the result and a session keep what the callback was given */
    INGLE_FLOW_CANCEL = 2 /* end with INGLE_CANCELLED; a session forgets the turn */
} ingle_flow;

/* Runs on the calling thread, and never again once it has returned STOP or CANCEL. `text` is `length` bytes of valid
 * UTF-8 and then a NUL, valid until the callback returns. `choice` is 0 unless the request has "n".
 * It must return: no exception or longjmp may leave it. A slow callback holds up no other call. */
typedef ingle_flow (*ingle_callback)(void *user_data, ingle_event event, const char *text, size_t length,
                                     uint32_t choice);

/* Generates the assistant's next turn, and returns when it has ended.
 *   {"messages": [{"role": "user", "content": "Hello"}], "tools": [...], "max_tokens": 100}
 * "messages" is a string or a list in OpenAI's form. The other fields are options.
 *
 * `cancel` may be null. So may `callback` or `result`, but not both. The result is
 *   {"text": "...", "reasoning": "", "tool_calls": [], "finish_reason": "stop", "message": {...},
 *    "usage": {"prompt_tokens": 9, "cached_tokens": 0, "completion_tokens": 5}, "metrics": {...}, ...}
 * where "finish_reason" is "stop", "length", "tool_calls" or "cancelled". A call that is cancelled, or that fails
 * once it has begun, still gives what it had: whatever the status, free *result if it is not null. */
ingle_status ingle_chat(ingle_model *model, const char *request_json, ingle_callback callback, void *user_data,
                        ingle_cancel *cancel, ingle_result **result);

/* The same with no template: {"prompt": "Once upon a time"}, or with a list of token ids as the prompt. */
ingle_status ingle_complete(ingle_model *model, const char *request_json, ingle_callback callback, void *user_data,
                            ingle_cancel *cancel, ingle_result **result);

/* From {"texts": ["...", ...], "truncate": false} to {"embeddings": [[...], ...]}, each of length 1. */
ingle_status ingle_embed(ingle_model *model, const char *request_json, ingle_result **result);

/* ---- Sessions: a conversation that keeps its history and its KV cache between turns ---- */

/* options_json is null, or has "system" (a system prompt) and options for every turn. */
ingle_status ingle_session_start(ingle_model *model, const char *options_json, ingle_session **session);

/* As ingle_chat, but "messages" holds only what is new. A session takes one turn at a time. */
ingle_status ingle_session_chat(ingle_session *session, const char *request_json, ingle_callback callback,
                                void *user_data, ingle_cancel *cancel, ingle_result **result);

/* {"messages": [...]}: the history. */
ingle_status ingle_session_messages(ingle_session *session, ingle_result **result);

/* Writes the history and the cache to a file, or replaces them with a file's. */
ingle_status ingle_session_save(ingle_session *session, const char *path);
ingle_status ingle_session_restore(ingle_session *session, const char *path);

/* Releases the cache and ends the handle. */
ingle_status ingle_session_finish(ingle_session *session);

/* ---- The log, which is one for the process and never holds prompts or answers ---- */

/* "debug", "info", "warning" or "error". The log goes to standard error unless it has a file. */
ingle_status ingle_log_level(const char *level);

/* Appends the log to a file. Naming the same file again does nothing, and naming another is refused. */
ingle_status ingle_log_to_file(const char *path);

ingle_status ingle_log_silence(void);

#ifdef __cplusplus
}
#endif
#endif
