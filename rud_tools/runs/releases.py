"""The hashes of the released scripts. All those of one script have the same algorithm and defaults.

`make release` appends to these lists, once the reference-run test has passed. A list holds:

- for format 1, the release, since its runs record nothing;
- for format 2, the hash that its runs record, and that of their script.py;
- for later formats, the hash of each algorithm section, and a prefix of the hash of each whole file, which
  identifies a run without its script.py.
"""

# fmt: off
RELEASE_HASHES = {
    "rud_td3": ["69c9dee", "9fa669609f42", "d9c9725b0222", "736c1d7901cc", "6dc2b7bf0969", "5e5e65515cf6",
        "4e2fef1020cc", "29a72ec29087", "2d2711c76c06", "f72ad65fd169", "0d203a6e04a7", "96e444768c69",
        "57813e7900ee", "8eddfa7bf01a", "07bd5f11d64b", "09fd640302c5", "ce50563e2974"],
    "td3": ["69c9dee", "d59449112920", "09236bd19009", "35fa174d5a56", "701713c7c2db", "6c22569b171b",
        "0b76445c67b9", "2b52b217c21c", "4ec51f8acf37", "d55456845957", "eb366eb2b513", "557a3fe0ae9f",
        "e99bbe8c7368", "6ddfc0d5e6e7", "a6d3ef046121", "0b0fa8400541", "c0a747155b9e"],
    "rud_ddpg": ["69c9dee", "6121752cfa59", "c879fcb1af04", "25af8fac445f", "cae648410b1d", "dc38da22bd84",
        "de3a9d301133", "848164f4142d", "85ba6d8e917b", "d1eaefc91a17", "d1fa3ccd166b", "063b5580155e",
        "d396c737f388", "75c0b7ad55b1", "d3bdc1a32bc1", "e611221da9e2", "486f9e6d107d", "56ec8010d459"],
    "ddpg": ["69c9dee", "6c9027b4c6c6", "9bc87b4407d4", "d61451de930b", "2a867bdae7fc", "82a1a40bd100",
        "9d985d523f37", "a06b99bbf89c", "60697fb9e80a", "b7f26507264e", "8ab65f630e08", "ca2e9f42379e",
        "65fc3a9e09f4", "b34012e36577", "ad52aef7e6d5", "d27688880ae9", "9500a0ca8592", "aa33a69752bb"],
    "rud_sac": ["40586d5f8326", "c82cc7ca74b0", "850fbc7f2550", "b5a4feb63640", "e77ca4040ced", "4a328f716614",
        "716098c401b7", "e44b988dfe23", "ac7e3a95df78", "f917b96c494f", "25a4fd07f147", "28cc3fc0526f",
        "e1618988acc1", "66e0624ff303", "0b516a38534c", "00be56a24d0e"],
    "rud_td3_parallel": ["02b5ca9fe5f5", "5c180626d162", "5b1f89bc15d6", "2250ad4fcc57", "495de331dd8b",
        "9ab52670c719", "cae3f921837f", "69482e5c0a7c", "15aa28b3e8ad", "a65151fd3358", "077cd5b6d9ce",
        "bd11747d1c4d", "fee6869a3a47", "bc2ca99eba6a", "297735944b50", "709bd64b758a", "e204cb544c56"],
    "ppo": ["69c9dee", "025bce2e34f0", "5bc4c70dc100", "aa5bd61df2fe", "26135f6b8deb", "c290c170d960",
        "cfb15d16192a", "c8144d92aa2d", "d9d2c019cc7a", "ad50368e5da9", "c27aed4aae80", "5fcc14569d56",
        "1cc0050de098", "3666b1a91a4b", "29206e54a634", "c7ac6436d9b7", "61d209a16dd3"],
    "baselines_ddpg": ["f44ddfffe10a", "817a57e25c57", "7842d132a881", "dc519520128a", "7703c38d3fe8",
        "19fb744f96ab", "425d0056788b", "3c4838a5ceae", "3a188ca18927", "68133fa54392", "e91353c5974a",
        "271b6fdac6a2"],
}
