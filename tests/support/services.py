"""Builds manifests."""

RAMP = "egress-proxy.egress-system.svc.cluster.local"
MARKER = "n3v3r-in-any-output"  # every credential in the tests holds this


def service(name, ports=None, external_name="remote.test", *, app_protocol=None, **annotations):
    """An ExternalName Service: `service("shop/pay", {443: 8443}, host_header="preserve")`.

    `ports` maps each port to its targetPort. Other keywords become `egress-proxy/` annotations.
    """
    namespace, name = name.split("/")
    spec = {"type": "ExternalName", "externalName": external_name}
    if ports:
        protocol = {"appProtocol": app_protocol} if app_protocol else {}
        spec["ports"] = [
            {"name": f"port-{port}", "port": port, "targetPort": target, **protocol}
            for port, target in ports.items()
        ]
    metadata = {
        "name": name,
        "namespace": namespace,
        "annotations": {f"egress-proxy/{key.replace('_', '-')}": value for key, value in annotations.items()},
    }
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}


def reencrypt(*args, **options):
    return service(*args, mode="reencrypt", **options)


def core(kind, name, **fields):
    """Any object of the core group: `core("ConfigMap", "shop/settings", data={})`."""
    namespace, name = name.split("/")
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "namespace": namespace}, **fields}


def secret(name, hosts="remote.test", kind="Opaque", **data):
    """`secret("shop/token", X_Api_Key="k")`: an underscore in a key is a hyphen, but in tls_crt a dot."""
    keys = {"tls_crt": "tls.crt", "tls_key": "tls.key"}
    texts = {keys.get(key, key.replace("_", "-")): value for key, value in data.items()}
    manifest = core("Secret", name, type=kind, stringData=texts)
    manifest["metadata"]["annotations"] = {"egress-proxy/hosts": hosts} if hosts else {}
    return manifest


def keys(name, auth, data, hosts="remote.test, *.remote.test"):
    """A Secret of that kind, whose keys are spelt as given."""
    manifest = secret(name, hosts) | {"stringData": data}
    manifest["metadata"]["annotations"]["egress-proxy/auth"] = auth
    return manifest


def tls_secret(name, certificate, key_of=None, **options):
    """From a trustme certificate."""
    chain = b"".join(each.bytes() for each in certificate.cert_chain_pems).decode()
    key = (key_of or certificate).private_key_pem.bytes().decode()
    return secret(name, kind="kubernetes.io/tls", tls_crt=chain, tls_key=key, **options)


def remote_cas(namespace, **cas):
    """The ConfigMap that `egress-proxy/remote-ca` reads, with each trustme CA under its keyword."""
    data = {key: ca.cert_pem.bytes().decode() for key, ca in cas.items()}
    return core("ConfigMap", f"{namespace}/egress-proxy-remote-ca", data=data)
