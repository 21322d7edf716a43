/* One turn of poller.py: wait, and serve each event whose tenant has time left. */

#include "compiled.h"

#include <sys/epoll.h>

#define BATCH 1024      /* as in poller.py */
#define LONG_READ 0.002 /* as in poller.py */

typedef struct {
    int fd, place;
    uint32_t events;
    double served;
} Event;

static PyObject *ready_name, *now_name, *resize_name, *crash_name, *waiting_name, *popleft_name;

static double monotonic(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

/* Borrowed. NULL if an earlier event has closed it. */
static PyObject *handler_of(PyObject *handlers, int fd)
{
    PyObject *key = PyLong_FromLong(fd), *handler = key ? PyDict_GetItem(handlers, key) : NULL;
    Py_XDECREF(key);
    return handler;
}

static SocketState *as_socket(PyObject *handler)
{
    SocketState *socket = (SocketState *)handler;
    int whole = handler && PyObject_TypeCheck(handler, &SocketStateType) && socket->tenant
        && PyObject_TypeCheck(socket->tenant, &TenantStateType);
    return whole ? socket : NULL;
}

static int longest_waiting_first(const void *left, const void *right)
{
    const Event *a = left, *b = right;
    return a->served != b->served ? (a->served > b->served ? 1 : -1) : a->place - b->place;
}

/* Steals `argument`, which may be NULL after an error. */
static int call(Turn *turn, PyObject *handler, PyObject *name, PyObject *argument)
{
    PyObject *result = argument ? PyObject_CallMethodOneArg(handler, name, argument) : NULL;
    turn->eventful = 1;
    Py_XDECREF(argument);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static int serve(Turn *turn, PyObject *handler, uint32_t events)
{
    int status = is_fast(handler) && ((SocketState *)handler)->mask == EPOLLIN
        ? forward(turn, (SocketState *)handler)
        : call(turn, handler, ready_name, PyLong_FromUnsignedLong(events));
    if (status < 0 && !PyErr_ExceptionMatches(PyExc_Exception))
        return -1;
    return status < 0 ? call(turn, handler, crash_name, caught()) : 0;
}

static int charge(Turn *turn, SocketState *socket, long long received, double seconds, PyObject *charged)
{
    TenantState *tenant = (TenantState *)socket->tenant;
    if (!tenant->spent && PyList_Append(charged, socket->tenant) < 0)
        return -1;
    tenant->spent += seconds;
    socket->served = turn->now;
    long long size = received < 0 ? 0 : socket->received - received; /* only a relay's reads are sized */
    if (size && (seconds > LONG_READ || (size >= socket->read_size && size < CHUNK)))
        return call(turn, (PyObject *)socket, resize_name, PyFloat_FromDouble(seconds));
    return 0;
}

/* Calls what is due, and says whether the handlers have left anything for Poller._serve or for Trio. */
static int has_work(PyObject *poller, PyObject *queued, PyObject *due)
{
    while (PyObject_Size(due) > 0) {
        PyObject *step = PyObject_CallMethodNoArgs(due, popleft_name), *result = step ? PyObject_CallNoArgs(step) : NULL;
        Py_XDECREF(step);
        Py_XDECREF(result);
        if (!result)
            return -1;
    }
    PyObject *waiting = PyObject_GetAttr(poller, waiting_name);
    int found = waiting ? waiting == Py_True || PyObject_Size(queued) : -1;
    Py_XDECREF(waiting);
    return PyErr_Occurred() ? -1 : found;
}

PyObject *take_turn(PyObject *module, PyObject *args)
{
    static struct epoll_event found[BATCH];
    static Event events[BATCH];
    static int crowded; /* the last turn left events waiting */
    int epoll, count, status = 0;
    double slice, timeout;
    PyObject *poller, *handlers, *charged, *queued, *due;
    Turn turn = {.now = monotonic()};
    if (!PyArg_ParseTuple(args, "O(iO!(ii)O!OO)dd", &poller, &epoll, &PyDict_Type, &handlers, &turn.pipe_out,
                          &turn.pipe_in, &PyList_Type, &charged, &queued, &due, &slice, &timeout))
        return NULL;
    double until = turn.now + timeout;
    do {
        int milliseconds = Py_MAX(0, (until - turn.now) * 1000 + 0.999); /* rounded up */
        WITHOUT_GIL(count = epoll_wait(epoll, found, BATCH, milliseconds));
        if (count < 0 && errno != EINTR)
            return PyErr_SetFromErrno(PyExc_OSError);
        double clock = turn.now = monotonic();
        PyObject *now = PyFloat_FromDouble(clock);
        status = now ? PyObject_SetAttr(poller, now_name, now) : -1;
        Py_XDECREF(now);
        for (int i = 0; i < count; i++) {
            SocketState *socket = crowded ? as_socket(handler_of(handlers, found[i].data.fd)) : NULL;
            events[i] = (Event){found[i].data.fd, i, found[i].events, socket ? socket->served : 0};
        }
        if (crowded && count > 1)
            qsort(events, count, sizeof *events, longest_waiting_first);
        crowded = 0;
        for (int i = 0; i < count && status == 0; i++) {
            PyObject *handler = handler_of(handlers, events[i].fd);
            SocketState *socket = as_socket(handler);
            if (socket && ((TenantState *)socket->tenant)->spent >= slice) {
                crowded = 1; /* epoll will report it again */
            } else if (handler) {
                long long received = socket && socket->flow != Py_None ? socket->received : -1;
                double started = clock;
                Py_INCREF(handler);
                status = serve(&turn, handler, events[i].events);
                clock = monotonic();
                if (status == 0 && socket && as_socket(handler))
                    status = charge(&turn, socket, received, clock - started, charged);
                Py_DECREF(handler);
            }
        }
        if (status == 0 && turn.eventful) {
            status = turn.eventful = has_work(poller, queued, due);
            clock = monotonic();
        }
        turn.now = clock;
        /* After EINTR, Python runs the signal's handler and calls again. */
    } while (status == 0 && count >= 0 && !crowded && turn.now < until);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

int prepare_turns(void)
{
    ready_name = PyUnicode_InternFromString("ready");
    now_name = PyUnicode_InternFromString("now");
    resize_name = PyUnicode_InternFromString("resize");
    crash_name = PyUnicode_InternFromString("crash");
    waiting_name = PyUnicode_InternFromString("tasks_waiting");
    popleft_name = PyUnicode_InternFromString("popleft");
    return popleft_name && waiting_name && ready_name && now_name && resize_name && crash_name ? 0 : -1;
}
