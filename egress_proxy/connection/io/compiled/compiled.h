/* What the C files share. Only the data path's one thread calls them, so the buffers need no lock. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#define CHUNK (256 << 10) /* as in buffers.py */

/* Bytes in a buffer that all connections share. They are valid until the next call that fills it. */
typedef struct {
    const char *at;
    size_t size;
} Span;

typedef struct {
    PyObject_HEAD
    PyObject *owner; /* the ssl module's object, which keeps `ssl` alive */
    void *ssl;
    PyObject *error, *pending_output;
    char needs_attention, closed;
} Records;

typedef struct {
    PyObject_HEAD
    PyObject *poller, *handlers, *address, *tenant, *tls, *account, *waiter, *wrapper, *early, *backlog, *broken;
    PyObject *flow, *peer, *rewrite, *rewriter;
    long long received, lost;
    double active, served;
    int fd, epoll, mask, last_read, read_size;
    char fast_path, splicing, paused, has_more, ended, at_fin, aborted, owes_fin, shut, shut_first;
    char skips_time_wait, bounded;
} SocketState;

typedef struct {
    PyObject_HEAD
    double spent;
} TenantState;

typedef struct {
    int pipe_out, pipe_in;
    double now;
    int eventful; /* Python was called, and may have left work for later */
} Turn;

extern PyTypeObject RecordsType, SocketStateType, TenantStateType;

/* Those that return an int give -1 with an exception set, and otherwise 0. */
int find_openssl(void);
int decrypt(Records *self, Span *data);
int encrypt(Records *self, Span *data);
PyObject *check_layout(PyObject *module, PyObject *make);
PyObject *view_of(Span data);

static inline int is_set(PyObject *field)
{
    return field && field != Py_None;
}

int prepare_sockets(void);
PyObject *accept_client(PyObject *module, PyObject *listener);
PyObject *open_socket(PyObject *module, PyObject *address);
PyObject *steer(PyObject *module, PyObject *args);

int prepare_fast_path(void);
PyObject *os_error(int code);
int is_fast(PyObject *handler);
int forward(Turn *turn, SocketState *source);

int prepare_turns(void);
PyObject *caught(void);
PyObject *take_turn(PyObject *module, PyObject *args);

/* Lets other threads run. epoll_wait alone would not: under load it returns before they have woken. */
#define WITHOUT_GIL(statement) Py_BEGIN_ALLOW_THREADS statement; Py_END_ALLOW_THREADS
