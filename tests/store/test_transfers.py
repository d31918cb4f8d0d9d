import hashlib

from hypothesis import given
from hypothesis import strategies as st

from modelyard.store.transfers import Arrival


@given(st.data(), st.lists(st.binary(min_size=1, max_size=4), max_size=8))
def test_the_sum_is_that_of_the_file_however_its_parts_arrive(tmp_path_factory, data, chunks):
    path = tmp_path_factory.getbasetemp() / "arrival"
    parts = [(sum(map(len, chunks[:at])), chunk) for at, chunk in enumerate(chunks)]
    garbled = [(offset, bytes(len(chunk))) for offset, chunk in parts if data.draw(st.booleans())]
    arrival = Arrival(path)
    for offset, chunk in garbled + data.draw(st.permutations(parts)):
        arrival.seek(offset)
        arrival.write(chunk)
    assert path.read_bytes() == b"".join(chunks)
    assert arrival.sha256 == hashlib.sha256(b"".join(chunks)).hexdigest()
