/* Starts Python or joins it, and carries calls in and errors out. build.py defines the INGLE_PYTHON_* macros. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "runtime.h"

#define SERIES Py_STRINGIFY(PY_MAJOR_VERSION) "." Py_STRINGIFY(PY_MINOR_VERSION)
#define REBUILD "; run `ingle capi build` again"

_Static_assert(sizeof(size_t) == sizeof(void *), "an output is stored alike whether it is a size or a pointer");

static pthread_once_t key_made = PTHREAD_ONCE_INIT, started = PTHREAD_ONCE_INIT;
static pthread_key_t last_error;
static const char *_Atomic obstacle; /* why Python cannot be used, if it cannot */
static pid_t owner;                  /* the process in which we started Python; 0 if we joined it */
static PyObject *library;            /* guarded by the GIL */

/* Keeps the shared object that holds `symbol` loaded for good, whatever the host later closes. */
static void pin(void *symbol, int flags) {
    Dl_info object;
    if (dladdr(symbol, &object)) dlopen(object.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE | flags);
}

static void make_key(void) {
    pin(&last_error, 0);
    pthread_key_create(&last_error, free);
}

const char *ingle_last_error(void) {
    pthread_once(&key_made, make_key);
    const char *message = pthread_getspecific(last_error);
    return message ? message : "";
}

ingle_status fail(ingle_status status, const char *message, const char *detail) {
    pthread_once(&key_made, make_key);
    size_t size = strlen(message) + (detail ? strlen(detail) : 0) + sizeof ": ";
    char *copy = malloc(size);
    if (copy) snprintf(copy, size, "%s%s%s", message, detail ? ": " : "", detail ? detail : "");
    free(pthread_getspecific(last_error));
    pthread_setspecific(last_error, copy);
    return status;
}

static PyStatus initialize(void) {
    PyPreConfig locale;
    PyPreConfig_InitIsolatedConfig(&locale); /* leaves the host's locale alone */
    locale.utf8_mode = 1;
    PyStatus status = Py_PreInitialize(&locale);
    if (PyStatus_Exception(status)) return status;

    PyConfig config;
    PyConfig_InitIsolatedConfig(&config); /* no PYTHON* variables, signal handlers or changes to stdio */
    config.isolated = 0;
    config.user_site_directory = INGLE_PYTHON_USER_SITE;
    /* This finds the environment and becomes sys.executable, which ingle runs to compile its kernels. */
    status = PyConfig_SetBytesString(&config, &config.program_name, INGLE_PYTHON_EXECUTABLE);
    if (!PyStatus_Exception(status)) status = Py_InitializeFromConfig(&config);
    PyConfig_Clear(&config);
    return status;
}

/* The first import of Python's signal module takes SIGINT if the host has no handler, whatever the configuration. */
static void import_signal_harmlessly(void) {
    struct sigaction hosts;
    sigaction(SIGINT, NULL, &hosts);
    Py_XDECREF(PyImport_ImportModule("signal"));
    PyErr_Clear();
    sigaction(SIGINT, &hosts, NULL);
}

static void note_exit(void) { obstacle = "the host has shut down its Python interpreter"; }

static const char *start_or_join(void) {
    /* If the host has a Python of its own, every Py* name here is that one's. */
    if (strncmp(Py_GetVersion(), SERIES ".", sizeof SERIES)) return "this process's Python is not " SERIES REBUILD;
    /* Extension modules look for libpython in the global scope, where a host's RTLD_LOCAL has not put it. */
    pin((void *)Py_IsInitialized, RTLD_GLOBAL);
    pthread_once(&key_made, make_key);
    if (Py_IsInitialized()) return NULL;

    /* Python prints a page to stderr when it cannot find its library, so look first. */
    if (access(INGLE_PYTHON_EXECUTABLE, X_OK)) return "there is no Python at " INGLE_PYTHON_EXECUTABLE REBUILD;
    if (access(INGLE_PYTHON_LANDMARK, R_OK)) return "Python's library lacks " INGLE_PYTHON_LANDMARK REBUILD;
    PyStatus status = initialize();
    if (PyStatus_Exception(status)) return status.err_msg ? status.err_msg : "Python exited as it started";
    owner = getpid();
    import_signal_harmlessly();
    PyEval_SaveThread();
    return NULL;
}

static void start(void) { obstacle = start_or_join(); }

/* Turns the pending exception into a status. */
static ingle_status fail_from_python(ingle_status status, const char *message) {
    if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) {
        PyErr_Clear();
        PyErr_SetInterrupt(); /* it is meant for a Python host, which sees it when this call returns */
        return fail(INGLE_CANCELLED, "the call was interrupted", NULL);
    }
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyObject *text = value ? PyObject_Repr(value) : NULL;
    fail(status, message, text ? PyUnicode_AsUTF8(text) : NULL);
    PyErr_Clear();
    Py_XDECREF(text);
    Py_XDECREF(type);
    Py_XDECREF(value);
    Py_XDECREF(traceback);
    return status;
}

static int open_library(void) {
    if (library) return 1;
    PyObject *module = PyImport_ImportModule("ingle.capi.library");
    PyObject *opened = module ? PyObject_CallMethod(module, "Library", "ii", INGLE_ABI_VERSION, owner != 0) : NULL;
    Py_XDECREF(module);
    if (!opened) return 0;
    if (library) { /* another thread got here while the import had released the GIL */
        Py_DECREF(opened);
    } else {
        library = opened;
        Py_AtExit(note_exit);
    }
    return 1;
}

static ingle_status call_with_gil(void *output, const char *name, const char *format, va_list values) {
    if (!open_library()) return fail_from_python(INGLE_RUNTIME_UNAVAILABLE, "cannot import ingle");
    PyObject *arguments = Py_VaBuildValue(format, values);
    PyObject *outcome = arguments ? PyObject_CallMethod(library, "call", "sO", name, arguments) : NULL;
    int status;
    Py_ssize_t number;
    const char *message;
    if (outcome && PyArg_ParseTuple(outcome, "iny", &status, &number, &message)) {
        if (output) memcpy(output, &number, sizeof number);
        if (status != INGLE_OK) fail(status, message, NULL);
    } else {
        status = fail_from_python(INGLE_INTERNAL, name);
    }
    Py_XDECREF(arguments);
    Py_XDECREF(outcome);
    return status;
}

ingle_status call(void *output, const char *name, const char *format, ...) {
    if (output) memset(output, 0, sizeof(void *));
    pthread_once(&started, start);
    const char *reason = obstacle;
    /* A fork copies Python's locks and not the threads that hold them. */
    if (!reason && owner && owner != getpid()) reason = "it was started before this process was forked";
    if (!reason && !Py_IsInitialized()) reason = "the host is shutting down its Python interpreter";
    if (reason) return fail(INGLE_RUNTIME_UNAVAILABLE, "ingle cannot run", reason);

    va_list values;
    va_start(values, format);
    PyGILState_STATE gil = PyGILState_Ensure();
    ingle_status status = call_with_gil(output, name, format, values);
    PyGILState_Release(gil);
    va_end(values);
    return status;
}
