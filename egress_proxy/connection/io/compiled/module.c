/* What _core.pyi and the Python twins describe. */

#include "compiled.h"

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "egress_proxy.connection.io.compiled._core",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){
        {"take_turn", take_turn, METH_VARARGS},
        {"check_layout", check_layout, METH_O},
        {"accept", accept_client, METH_O},
        {"open_socket", open_socket, METH_O},
        {"steer", steer, METH_VARARGS},
        {NULL},
    },
};

PyMODINIT_FUNC PyInit__core(void)
{
    int failed = find_openssl() < 0 || prepare_sockets() < 0 || prepare_fast_path() < 0 || prepare_turns() < 0;
    PyObject *module = failed ? NULL : PyModule_Create(&definition);
    PyTypeObject *types[] = {&RecordsType, &SocketStateType, &TenantStateType};
    for (size_t i = 0; module && i < Py_ARRAY_LENGTH(types); i++)
        if (PyModule_AddType(module, types[i]) < 0)
            Py_CLEAR(module);
    return module;
}
