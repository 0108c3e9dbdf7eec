from types import SimpleNamespace

import trustme


def issue(folder, *names):
    """A new authority, and a certificate from it for these names. Returns the three paths."""
    folder.mkdir()
    paths = SimpleNamespace(**{name: str(folder / f"{name}.pem") for name in ("ca", "cert", "key")})
    authority = trustme.CA()
    certificate = authority.issue_cert(*names)
    authority.cert_pem.write_to_path(paths.ca)
    certificate.cert_chain_pems[0].write_to_path(paths.cert)
    certificate.private_key_pem.write_to_path(paths.key)
    paths.mesh = ("--mesh-cert", paths.cert, "--mesh-key", paths.key, "--mesh-ca", paths.ca)
    paths.public = ("--tls-cert", paths.cert, "--tls-key", paths.key)
    return paths
