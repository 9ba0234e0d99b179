"""An SFTP server on loopback, whose root is a temporary folder."""

import asyncio
import json
import os
import threading

import asyncssh
import pytest

USER, PASSWORD = "tester", "not-a-secret"


class SftpServer:
    def __init__(self, root):
        self.root = root
        self.replaces_on_rename = True
        """Whether it has OpenSSH's extension for that."""
        self.drops = []
        """The next requests, by name, on which it drops the connection."""
        self.host_key, self.client_key = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(2))
        self._loop, self._connections = asyncio.new_event_loop(), []
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._listener = self._run(self._listen())
        self.port = self._listener.get_port()
        self.conn_id = f"sftp_{self.port}"

    def url(self, path=""):
        return f"sftp://127.0.0.1/{path}"

    def connection(self, password=PASSWORD, **extra):
        login = {"login": USER, "password": password, "extra": extra}
        return json.dumps({"conn_type": "sftp", "host": "127.0.0.1", "port": self.port, **login})

    def listing(self):
        return sorted(path.relative_to(self.root).as_posix() for path in self.root.rglob("*") if path.is_file())

    def hang_up(self):
        async def abort():
            for connection in self._connections:
                connection.abort()
                await connection.wait_closed()

        self._run(abort())

    def stop_listening(self):
        self._loop.call_soon_threadsafe(self._listener.close)
        self.hang_up()

    def close(self):
        self.stop_listening()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    async def _listen(self):
        server = self

        class Login(asyncssh.SSHServer):
            def connection_made(self, connection):
                server._connections.append(connection)

            def public_key_auth_supported(self):
                return True

            def validate_public_key(self, username, key):
                return key == server.client_key.convert_to_public()

            def password_auth_supported(self):
                return True

            def validate_password(self, username, password):
                return (username, password) == (USER, PASSWORD)

        class Files(asyncssh.SFTPServer):
            def __init__(self, channel):
                super().__init__(channel, chroot=os.fsencode(server.root))

            def arrived(self, request):
                if server.drops[:1] == [request]:
                    del server.drops[0]
                    self.connection.abort()

            def read(self, *arguments):
                self.arrived("read")
                return super().read(*arguments)

            def write(self, *arguments):
                self.arrived("write")
                return super().write(*arguments)

            def posix_rename(self, *arguments):
                if not server.replaces_on_rename:
                    raise asyncssh.SFTPOpUnsupported("This server has no extensions")
                self.arrived("rename")
                return super().posix_rename(*arguments)

        key = self.host_key
        return await asyncssh.listen("127.0.0.1", 0, server_factory=Login, server_host_keys=[key], sftp_factory=Files)


@pytest.fixture
def sftp(tmp_path_factory, monkeypatch):
    """A new server, whose connection is in the environment."""
    # The client would otherwise offer the developer's own keys.
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    server = SftpServer(tmp_path_factory.mktemp("sftp"))
    monkeypatch.setenv(f"AIRFLOW_CONN_{server.conn_id.upper()}", server.connection())
    yield server
    server.close()
