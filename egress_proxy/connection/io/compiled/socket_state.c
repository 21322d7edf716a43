/* socket_state.py, with no Python socket object, and with its fields where fast_path.c can reach them. */

#include "compiled.h"

#include <arpa/inet.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>

#define FIRST_READ (16 << 10) /* as in buffers.py */
#define UNSENT (320 << 10)    /* as in kernel_buffers.py */

#define OBJECTS(X) \
    X(poller) X(address) X(tenant) X(tls) X(account) X(waiter) X(wrapper) X(early) X(backlog) X(broken) \
    X(flow) X(peer) X(rewrite) X(rewriter)

static PyObject *shared_name, *now_name, *unsent_name, *closed_name, *error_name;

static int traverse(SocketState *self, visitproc visit, void *arg)
{
#define VISIT(name) Py_VISIT(self->name);
    OBJECTS(VISIT)
    Py_VISIT(self->handlers);
    return 0;
}

static int clear(SocketState *self)
{
    self->fast_path = 0;
#define CLEAR(name) Py_CLEAR(self->name);
    OBJECTS(CLEAR)
    Py_CLEAR(self->handlers);
    return 0;
}

static void dealloc(SocketState *self)
{
    PyObject_GC_UnTrack(self);
    clear(self);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *failed(void)
{
    return PyErr_SetFromErrno(PyExc_OSError);
}

static int is_true(PyObject *object, PyObject *name)
{
    PyObject *value = PyObject_GetAttr(object, name);
    int answer = value ? PyObject_IsTrue(value) : -1;
    Py_XDECREF(value);
    return answer;
}

/* With a NULL handler it removes the entry. */
static int set_handler(SocketState *self, PyObject *handler)
{
    PyObject *key = PyLong_FromLong(self->fd);
    int status = !key ? -1 : handler ? PyDict_SetItem(self->handlers, key, handler) : PyDict_DelItem(self->handlers, key);
    Py_XDECREF(key);
    return status;
}

static int init(SocketState *self, PyObject *args, PyObject *keywords)
{
    PyObject *poller, *address, *tenant;
    if (!PyArg_ParseTuple(args, "OiUO", &poller, &self->fd, &address, &tenant))
        return -1;
#define SET_NONE(name) Py_XSETREF(self->name, Py_NewRef(Py_None));
    OBJECTS(SET_NONE)
    Py_SETREF(self->poller, Py_NewRef(poller));
    Py_SETREF(self->address, Py_NewRef(address));
    Py_SETREF(self->tenant, Py_NewRef(tenant));
    self->read_size = FIRST_READ;
    Py_SETREF(self->early, PyBytes_FromString(""));
    Py_SETREF(self->backlog, Py_XNewRef(self->early));
    PyObject *shared = PyObject_GetAttr(poller, shared_name), *handlers, *rest;
    PyObject *now = shared ? PyObject_GetAttr(poller, now_name) : NULL;
    if (now && PyArg_ParseTuple(shared, "iO!OOOO", &self->epoll, &PyDict_Type, &handlers, &rest, &rest, &rest, &rest)) {
        Py_XSETREF(self->handlers, Py_NewRef(handlers));
        self->active = PyFloat_AsDouble(now);
    }
    Py_XDECREF(shared);
    Py_XDECREF(now);
    return PyErr_Occurred() ? -1 : set_handler(self, (PyObject *)self);
}

static int watch(SocketState *self, int mask)
{
    struct epoll_event event = {.events = mask, .data.fd = self->fd};
    int operation = !mask ? EPOLL_CTL_DEL : self->mask ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    if (mask != self->mask && epoll_ctl(self->epoll, operation, self->fd, &event) < 0)
        return failed(), -1;
    self->mask = mask;
    return 0;
}

static PyObject *method_watch(SocketState *self, PyObject *number)
{
    long mask = PyLong_AsLong(number);
    return PyErr_Occurred() || watch(self, mask) < 0 ? NULL : Py_NewRef(Py_None);
}

typedef union {
    struct sockaddr any;
    struct sockaddr_in four;
    struct sockaddr_in6 six;
} Address;

static PyObject *start_connecting(SocketState *self, PyObject *number)
{
    long port = PyLong_AsLong(number);
    const char *text = PyErr_Occurred() ? NULL : PyUnicode_AsUTF8(is_set(self->address) ? self->address : Py_None);
    if (!text)
        return NULL;
    Address to = {.six = {.sin6_family = strchr(text, ':') ? AF_INET6 : AF_INET, .sin6_port = htons(port)}};
    int six = to.any.sa_family == AF_INET6;
    if (inet_pton(to.any.sa_family, text, six ? (void *)&to.six.sin6_addr : (void *)&to.four.sin_addr) != 1)
        return PyLong_FromLong(EINVAL);
    return PyLong_FromLong(connect(self->fd, &to.any, six ? sizeof to.six : sizeof to.four) < 0 ? errno : 0);
}

static PyObject *method_read(SocketState *self, PyObject *unused)
{
    static char buffer[CHUNK]; /* not fast_path.c's, which a rewriter that calls this may be reading */
    ssize_t size = recv(self->fd, buffer, Py_MAX(1, Py_MIN(self->read_size, CHUNK)), 0);
    if (size < 0)
        return errno == EAGAIN ? Py_NewRef(Py_None) : failed();
    self->received += size;
    return PyBytes_FromStringAndSize(buffer, size);
}

static Py_ssize_t backlog_of(SocketState *self)
{
    Py_ssize_t size = is_set(self->backlog) ? PyObject_Size(self->backlog) : 0;
    return size < 0 ? PyErr_Clear(), 0 : size;
}

static PyObject *method_send(SocketState *self, PyObject *data)
{
    Py_buffer view;
    if (backlog_of(self) || is_set(self->broken))
        return PyObject_CallMethod((PyObject *)self, "keep", "(O)", data);
    if (PyObject_GetBuffer(data, &view, PyBUF_SIMPLE) < 0)
        return NULL;
    ssize_t sent = view.len ? send(self->fd, view.buf, view.len, MSG_NOSIGNAL) : 0;
    int code = sent < 0 ? errno : EAGAIN;
    Span rest = {(char *)view.buf + Py_MAX(sent, 0), view.len - Py_MAX(sent, 0)};
    PyObject *result = !rest.size ? Py_NewRef(Py_True)
                                  : PyObject_CallMethod((PyObject *)self, "keep", "NN", view_of(rest), os_error(code));
    PyBuffer_Release(&view);
    return result;
}

static PyObject *unsent(SocketState *self, PyObject *unused)
{
    int queued;
    return ioctl(self->fd, SIOCOUTQNSD, &queued) < 0 ? failed() : PyLong_FromSsize_t(queued + backlog_of(self));
}

static PyObject *untroubled(SocketState *self, void *unused)
{
    int trouble = self->ended || self->aborted || self->owes_fin || is_set(self->broken) || backlog_of(self);
    if (!trouble && is_set(self->early))
        trouble = PyObject_IsTrue(self->early);
    PyObject *names[] = {closed_name, error_name, unsent_name};
    for (size_t i = 0; !trouble && is_set(self->tls) && i < Py_ARRAY_LENGTH(names); i++)
        trouble = is_true(self->tls, names[i]);
    return trouble < 0 ? NULL : PyBool_FromLong(!trouble);
}

static PyObject *leave_flow(SocketState *self, PyObject *unused)
{
    self->fast_path = 0;
    SET_NONE(flow) SET_NONE(peer) SET_NONE(rewrite) SET_NONE(rewriter)
    Py_RETURN_NONE;
}

static int is_established(SocketState *self)
{
    unsigned char state = 0; /* the first byte of tcp_info */
    socklen_t size = 1;
    return !self->at_fin && getsockopt(self->fd, IPPROTO_TCP, TCP_INFO, &state, &size) == 0 && state == TCP_ESTABLISHED;
}

static PyObject *method_is_established(SocketState *self, PyObject *unused)
{
    return PyBool_FromLong(is_established(self));
}

static PyObject *send_fin(SocketState *self, PyObject *unused)
{
    self->shut = 1;
    self->shut_first = is_set(self->account) && is_established(self);
    shutdown(self->fd, SHUT_WR);
    Py_RETURN_NONE;
}

/* Closing takes it out of the epoll set, unless a child that is about to exec holds a copy. For that moment
 * the next socket with this number may be woken for nothing, which every handler allows for. */
static PyObject *close_descriptor(SocketState *self, PyObject *reset)
{
    if (!PyObject_IsTrue(reset))
        setsockopt(self->fd, SOL_SOCKET, SO_LINGER, &(struct linger){0}, sizeof(struct linger));
    if (!self->handlers || set_handler(self, NULL) < 0)
        return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "the socket was never opened");
    close(self->fd);
    self->fd = -1;
    self->mask = self->fast_path = 0;
    return is_set(self->wrapper) ? PyObject_CallMethod(self->wrapper, "detach", NULL) : Py_NewRef(Py_None);
}

PyObject *accept_client(PyObject *module, PyObject *listener)
{
    Address from;
    socklen_t size = sizeof from;
    int listening = PyObject_AsFileDescriptor(listener);
    if (listening < 0)
        return NULL;
    int fd = accept4(listening, &from.any, &size, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0)
        return errno == EAGAIN ? Py_NewRef(Py_None) : failed();
    char text[INET6_ADDRSTRLEN] = "";
    if (from.any.sa_family == AF_INET)
        inet_ntop(AF_INET, &from.four.sin_addr, text, sizeof text);
    else if (IN6_IS_ADDR_V4MAPPED(&from.six.sin6_addr))
        inet_ntop(AF_INET, from.six.sin6_addr.s6_addr + 12, text, sizeof text);
    else
        inet_ntop(AF_INET6, &from.six.sin6_addr, text, sizeof text);
    return Py_BuildValue("is", fd, text);
}

PyObject *open_socket(PyObject *module, PyObject *address)
{
    const char *text = PyUnicode_AsUTF8(address);
    if (!text)
        return NULL;
    int fd = socket(strchr(text, ':') ? AF_INET6 : AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return failed();
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){UNSENT}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return PyLong_FromLong(fd);
}

/* Only a session whose records are in Python can be renegotiating. */
static int is_renegotiating(SocketState *self)
{
    if (!is_set(self->tls) || PyObject_TypeCheck(self->tls, &RecordsType) || self->ended)
        return 0;
    return is_true(self->tls, unsent_name);
}

static int steer_one(SocketState *each, SocketState *peer, int is_fed, int holds_fin)
{
    Py_ssize_t backlog = backlog_of(each);
    if (each->owes_fin && !(backlog || each->shut || holds_fin))
        Py_DECREF(send_fin(each, NULL));
    int mask = backlog || (is_fed && !is_set(each->broken)) ? EPOLLOUT : 0, renegotiating = is_renegotiating(peer);
    if (renegotiating < 0)
        return -1;
    int held_up = each->at_fin || each->paused || backlog_of(peer) || renegotiating
        || (is_set(peer->broken) && !is_set(each->broken)) || backlog > 2 * CHUNK;
    each->fast_path = !(held_up || is_set(peer->broken));
    return watch(each, held_up ? mask : mask | EPOLLIN);
}

PyObject *steer(PyObject *module, PyObject *args)
{
    SocketState *client;
    PyObject *remotes;
    int holds_fin;
    if (!PyArg_ParseTuple(args, "O!O!p", &SocketStateType, &client, &PyTuple_Type, &remotes, &holds_fin))
        return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(remotes);
    SocketState *fullest = NULL, *each = client;
    int has_more = client->has_more && !count;
    for (Py_ssize_t i = 0; i < count; i++) {
        each = (SocketState *)PyTuple_GET_ITEM(remotes, i);
        if (!PyObject_TypeCheck(each, &SocketStateType))
            return PyErr_Format(PyExc_TypeError, "expected sockets");
        if (steer_one(each, client, client->has_more && i == count - 1, holds_fin && i == count - 1) < 0)
            return NULL;
        fullest = backlog_of(each) ? each : fullest;
        has_more |= each->has_more;
    }
    return steer_one(client, fullest ? fullest : each, has_more, 0) < 0 ? NULL : Py_NewRef(Py_None);
}

int prepare_sockets(void)
{
    shared_name = PyUnicode_InternFromString("shared");
    now_name = PyUnicode_InternFromString("now");
    unsent_name = PyUnicode_InternFromString("unsent");
    closed_name = PyUnicode_InternFromString("closed");
    error_name = PyUnicode_InternFromString("error");
    return shared_name && now_name && unsent_name && closed_name && error_name ? 0 : -1;
}

#define FIELD(name, type) {#name, type, offsetof(SocketState, name)}
#define OBJECT_FIELD(name) FIELD(name, T_OBJECT_EX), /* the kind that the interpreter reads quickest */
#define METHOD(name, function, kind) {name, (PyCFunction)function, kind}

PyTypeObject SocketStateType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "egress_proxy.connection.io.compiled.SocketState",
    .tp_basicsize = sizeof(SocketState),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)init,
    .tp_traverse = (traverseproc)traverse,
    .tp_clear = (inquiry)clear,
    .tp_dealloc = (destructor)dealloc,
    .tp_methods = (PyMethodDef[]){
        METHOD("watch", method_watch, METH_O), METHOD("start_connecting", start_connecting, METH_O),
        METHOD("read", method_read, METH_NOARGS), METHOD("send", method_send, METH_O),
        METHOD("unsent", unsent, METH_NOARGS), METHOD("is_established", method_is_established, METH_NOARGS),
        METHOD("send_fin", send_fin, METH_NOARGS), METHOD("close_descriptor", close_descriptor, METH_O),
        METHOD("leave_flow", leave_flow, METH_NOARGS),
        {NULL},
    },
    .tp_getset = (PyGetSetDef[]){{"untroubled", (getter)untroubled}, {NULL}},
    .tp_members = (PyMemberDef[]){
        OBJECTS(OBJECT_FIELD)
        FIELD(received, T_LONGLONG), FIELD(lost, T_LONGLONG), FIELD(active, T_DOUBLE), FIELD(served, T_DOUBLE),
        FIELD(fd, T_INT), FIELD(mask, T_INT), FIELD(last_read, T_INT), FIELD(read_size, T_INT),
        FIELD(fast_path, T_BOOL), FIELD(splicing, T_BOOL), FIELD(paused, T_BOOL), FIELD(has_more, T_BOOL),
        FIELD(ended, T_BOOL), FIELD(at_fin, T_BOOL), FIELD(aborted, T_BOOL), FIELD(owes_fin, T_BOOL),
        FIELD(shut, T_BOOL), FIELD(shut_first, T_BOOL), FIELD(skips_time_wait, T_BOOL), FIELD(bounded, T_BOOL),
        {NULL},
    },
};

PyTypeObject TenantStateType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "egress_proxy.connection.io.compiled.TenantState",
    .tp_basicsize = sizeof(TenantState),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_members = (PyMemberDef[]){{"spent", T_DOUBLE, offsetof(TenantState, spent)}, {NULL}},
};
