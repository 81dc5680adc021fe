"""`released/chat.session` was saved by ingle 0.1.0, on the random Llama. The expected tokens are that release's too."""

from pathlib import Path

import ingle


def test_a_session_saved_by_the_first_release_goes_on(path_of):
    with ingle.load(path_of("llama"), chat_template="chatml", threads=1) as model:
        session = model.session()
        session.restore(Path(__file__).parent / "released" / "chat.session")
        said = [(message["role"], message["content"]) for message in session.messages]
        assert said == [("user", "Zoë?"), ("assistant", "Yes."), ("user", "Hi"), ("assistant", "ok")]
        assert session.chat("And?", temperature=0, max_tokens=6).token_ids == [168, 186, 53, 253, 70, 45]
