/* A host that loads the library privately, as plug-in systems do, and finds its process unchanged. It is not linked
 * with the library. Prints the status and message of a first call that fails. */
#include "check.h"

#include <dlfcn.h>
#include <locale.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#define FIND(name) ((__typeof__(name) *)dlsym(library, #name))

static void on_signal(int number) { (void)number; }

int main(int argc, char **argv) {
    CHECK(argc == 4);
    struct sigaction before[32] = {0}, after[32] = {0};
    signal(SIGTERM, on_signal);
    signal(SIGINT, SIG_DFL);
    for (int number = 1; number < 32; number++) sigaction(number, NULL, &before[number]);

    void *library = dlopen(argv[2], RTLD_NOW | RTLD_LOCAL);
    CHECK(library);
    ingle_model *model;
    ingle_result *result;
    ingle_status status = FIND(ingle_model_create)(&model);
    if (status != INGLE_OK) {
        CHECK(!model && FIND(ingle_model_create)(&model) == status);
        return printf("%d %s\n", status, FIND(ingle_last_error)()) < 0;
    }
    CHECK(FIND(ingle_model_load)(model, argv[1]) == INGLE_OK);
    dlclose(library);
    library = dlopen(argv[2], RTLD_NOW | RTLD_LOCAL);
    CHECK(FIND(ingle_chat)(model, JSON({"messages": "Hi", "max_tokens": 2}), NULL, NULL, NULL, &result) == INGLE_OK);

    for (int number = 1; number < 32; number++) {
        sigaction(number, NULL, &after[number]);
        CHECK(after[number].sa_handler == before[number].sa_handler);
    }
    CHECK(!strcmp(setlocale(LC_ALL, NULL), "C"));

    /* The argument is Python source, which looks at the interpreter from inside. */
    int (*take_gil)(void) = dlsym(RTLD_DEFAULT, "PyGILState_Ensure");
    void (*release_gil)(int) = dlsym(RTLD_DEFAULT, "PyGILState_Release");
    int (*run)(const char *) = dlsym(RTLD_DEFAULT, "PyRun_SimpleString");
    int gil = take_gil();
    CHECK(run(argv[3]) == 0);
    release_gil(gil);

    int outcome;
    if (!fork()) _exit(FIND(ingle_model_unload)(model));
    wait(&outcome);
    CHECK(WIFEXITED(outcome) && WEXITSTATUS(outcome) == INGLE_RUNTIME_UNAVAILABLE);
    /* It exits with the model still active. */
}
