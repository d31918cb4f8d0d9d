"""A stand-in for CoreDNS, whose image the test cluster cannot pull.

It knows only the names that a headless Service gives its pods, and reads them from the EndpointSlices as CoreDNS does.
"""

import json
import socket
import socketserver
import struct
import subprocess
import threading

DOMAIN = "cluster.local"
_HEADER_BYTES, _IPV4_QUESTION = 12, b"\0\1\0\1"
_FOUND, _NO_SUCH_NAME = 0x8580, 0x8583


def _addresses(labels):
    match labels:
        case [host, service, namespace, "svc", "cluster", "local"]:
            path = f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
            query = f"{path}?labelSelector=kubernetes.io/service-name={service}"
            for group in json.loads(subprocess.check_output(["kubectl", "get", "--raw", query]))["items"]:
                for endpoint in group["endpoints"] or []:
                    if endpoint.get("hostname") == host and endpoint["conditions"]["ready"]:
                        return endpoint["addresses"]
    return []


class _Resolver(socketserver.BaseRequestHandler):
    def handle(self):
        query, connection = self.request
        labels, end = [], _HEADER_BYTES
        while length := query[end]:
            labels.append(query[end + 1 : end + 1 + length].decode())
            end += 1 + length
        question, found = query[_HEADER_BYTES : end + 5], _addresses(labels)
        # Each record points back to the question's name, and may be cached for 30 s.
        records = [
            struct.pack("!HHHIH", 0xC000 | _HEADER_BYTES, 1, 1, 30, 4) + socket.inet_aton(address)
            for address in found
            if question.endswith(_IPV4_QUESTION)
        ]
        header = query[:2] + struct.pack("!5H", _FOUND if found else _NO_SUCH_NAME, 1, len(records), 0, 0)
        connection.sendto(header + question + b"".join(records), self.client_address)


def serve(address):
    server = socketserver.ThreadingUDPServer((address, 53), _Resolver)
    threading.Thread(target=server.serve_forever, daemon=True).start()
