/* The usual path of relay/flow.py: read, decrypt, rewrite, encrypt, write, with the socket taking it all.
 *
 * It decides nothing. Whatever else happens is handed to the same method of Flow that Flow.ready calls.
 * A rewriter changes a socket's peer only in `attend`, and never inside `rewrite`.
 */

#include "compiled.h"

#include <fcntl.h>
#include <sys/socket.h>

#define LARGE (16 << 10) /* as in flow.py */

static char scratch[CHUNK];
static PyObject *needs_attention;

static int ignore(PyObject *result)
{
    Py_XDECREF(result);
    return result ? 0 : -1;
}

PyObject *caught(void)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return error;
}

PyObject *os_error(int code)
{
    return PyObject_CallFunction(PyExc_OSError, "is", code, strerror(code));
}

/* Calls a method of a socket's Flow. The arguments are PyObject_CallMethod's. */
#define TELL(turn, socket, ...) \
    ((turn)->eventful = 1, ignore(PyObject_CallMethod((socket)->flow, __VA_ARGS__)))

/* `code` is why the socket did not take `rest`. */
static int refused(Turn *turn, SocketState *sink, int code, Span rest)
{
    return TELL(turn, sink, "write_stopped", "ONN", sink, view_of(rest), os_error(code));
}

/* The pipe is emptied before anything else can run or fail: see Pipe in buffers.py. */
static int flush_pipe(Turn *turn, SocketState *sink, size_t size)
{
    ssize_t sent;
    WITHOUT_GIL(sent = splice(turn->pipe_out, NULL, sink->fd, NULL, size, SPLICE_F_NONBLOCK));
    int code = sent < 0 ? errno : EAGAIN;
    size_t rest = size - Py_MAX(sent, 0);
    for (ssize_t taken = 0, count; (size_t)taken < rest; taken += count)
        if ((count = read(turn->pipe_out, scratch + taken, rest - taken)) <= 0)
            Py_FatalError("the splice pipe could not be emptied");
    return rest ? refused(turn, sink, code, (Span){scratch, rest}) : 0;
}

static int write_to(Turn *turn, SocketState *sink, Span data)
{
    Span plain = data;
    if (!data.size || !sink)
        return 0;
    if (is_set(sink->tls) && encrypt((Records *)sink->tls, &data) < 0) {
        if (!PyErr_ExceptionMatches(PyExc_OSError))
            return -1;
        PyObject *error = caught();
        return TELL(turn, sink, "write_stopped", "ONN", sink, view_of(plain), error);
    }
    ssize_t sent;
    WITHOUT_GIL(sent = send(sink->fd, data.at, data.size, MSG_NOSIGNAL));
    if (sent < 0)
        return refused(turn, sink, errno, data);
    Span rest = {data.at + sent, data.size - sent};
    return rest.size ? refused(turn, sink, EAGAIN, rest) : 0;
}

/* Returns 1 if the rewriter needs attention. */
static int rewrite_to(Turn *turn, SocketState *source, SocketState *sink, Span data)
{
    /* A head would be copied from a view anyway, and a large read is mostly body, which is only counted. */
    PyObject *before = data.size < LARGE ? PyBytes_FromStringAndSize(data.at, data.size) : view_of(data);
    PyObject *rewrite = Py_NewRef(source->rewrite), *after = before ? PyObject_CallOneArg(rewrite, before) : NULL;
    Py_DECREF(rewrite); /* it may have put another in its place */
    Py_buffer buffer;
    int status = after ? PyObject_GetBuffer(after, &buffer, PyBUF_SIMPLE) : -1;
    if (status == 0) {
        status = write_to(turn, sink, (Span){buffer.buf, buffer.len});
        PyBuffer_Release(&buffer);
    }
    Py_XDECREF(before);
    Py_XDECREF(after);
    PyObject *flag = status < 0 ? NULL : PyObject_GetAttr(source->rewriter, needs_attention);
    status = flag ? PyObject_IsTrue(flag) : -1;
    Py_XDECREF(flag);
    return status;
}

int forward(Turn *turn, SocketState *source)
{
    SocketState *sink = is_set(source->peer) ? (SocketState *)source->peer : NULL; /* none before a first request */
    Records *tls = is_set(source->tls) ? (Records *)source->tls : NULL;
    int spliced = source->splicing, most = Py_MAX(1, Py_MIN(source->read_size, CHUNK));
    ssize_t size = spliced ? splice(source->fd, NULL, turn->pipe_in, NULL, most, SPLICE_F_NONBLOCK)
                           : recv(source->fd, scratch, most, 0);
    source->splicing = 0;
    if (size < 0)
        return errno == EAGAIN ? 0 : TELL(turn, source, "abort", "ON", source, os_error(errno));
    if (!size)
        return spliced ? 0 : TELL(turn, source, "end_of_file", "O", source);
    source->received += size;
    source->last_read = size;
    source->active = turn->now;

    Span data = {scratch, size};
    if (!tls && !is_set(source->rewrite) && !is_set(sink->tls)) {
        source->splicing = size >= LARGE;
        return spliced ? flush_pipe(turn, sink, size) : write_to(turn, sink, data);
    }
    if (source->ended) /* see Flow.forward */
        return 0;
    if (tls && decrypt(tls, &data) < 0)
        return -1;
    int status = is_set(source->rewrite) ? rewrite_to(turn, source, sink, data) : write_to(turn, sink, data);
    if (status < 0)
        return -1;
    return status || (tls && tls->needs_attention) ? TELL(turn, source, "attend", "O", source) : 0;
}

/* Python may put anything in a field, so each is checked before it is cast. */
static int is_socket(PyObject *object)
{
    SocketState *socket = (SocketState *)object;
    return object && PyObject_TypeCheck(object, &SocketStateType) && socket->flow && socket->rewriter
        && (!is_set(socket->tls) || PyObject_TypeCheck(socket->tls, &RecordsType));
}

int is_fast(PyObject *handler)
{
    SocketState *source = (SocketState *)handler;
    return is_socket(handler) && source->fast_path
        && (is_socket(source->peer) || (!is_set(source->peer) && is_set(source->rewrite) && !source->splicing));
}

int prepare_fast_path(void)
{
    return (needs_attention = PyUnicode_InternFromString("needs_attention")) ? 0 : -1;
}
