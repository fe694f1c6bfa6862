from server_load import run_load


def test_concurrent_clients_get_right_answers_and_lose_no_write(photo_directory):
    counts, _ = run_load(photo_directory, client_count=8, seconds=4)
    assert counts.pop("lost writes") == 0
    assert set(counts) == {"search_photo", "fetch_thumbnail", "write_key"}
