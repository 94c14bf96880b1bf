use memtrade_commands::Parser;
use proptest::prelude::*;

type Requests = Vec<Vec<Vec<u8>>>;

/// Feeds a parser `step` bytes at a time. Returns the requests, and the error if one followed.
fn parse(stream: &[u8], step: usize) -> (Requests, String) {
    let (mut parser, mut input, mut requests) = (Parser::default(), Vec::new(), Vec::new());
    let mut error_text = Vec::new();
    'stream: for piece in stream.chunks(step) {
        input.extend_from_slice(piece);
        loop {
            let mut args = Vec::new();
            match parser.parse(&mut input, true, &mut args) {
                Ok(Some(length)) => {
                    requests.push(args.into_iter().map(|place| input[place].to_vec()).collect());
                    input.drain(..length);
                }
                Ok(None) => break,
                Err(error) => {
                    error.write(&mut error_text);
                    break 'stream;
                }
            }
        }
    }
    (requests, String::from_utf8_lossy(&error_text).into())
}

proptest! {
    #[test]
    fn requests_come_out_as_they_went_in(
        requests in prop::collection::vec(prop::collection::vec(any::<Vec<u8>>(), 0..4), 1..4),
        step in 1..40usize,
    ) {
        let mut stream = Vec::new();
        for request in &requests {
            stream.extend(format!("*{}\r\n", request.len()).bytes());
            for arg in request {
                stream.extend([format!("${}\r\n", arg.len()).as_bytes(), arg, b"\r\n"].concat());
            }
        }
        prop_assert_eq!(parse(&stream, step), (requests, String::new()));
    }

    #[test]
    fn any_input_means_the_same_however_it_is_split(stream in "([*$][-012]?|\r\n|[\r\n\"' ax\\\\]){1,30}") {
        prop_assert_eq!(parse(stream.as_bytes(), 1), parse(stream.as_bytes(), 1000));
    }
}

#[test]
fn endless_lines_and_huge_counts_are_refused() {
    let endless = "1".repeat(70_000);
    for (stream, reason) in [
        (endless.clone(), "too big inline request"),
        (format!("*{endless}"), "too big mbulk count string"),
        (format!("*1\r\n${endless}"), "too big bulk count string"),
        ("*1048577\r\n".into(), "invalid multibulk length"),
    ] {
        let expected = (vec![], format!("-ERR Protocol error: {reason}\r\n"));
        assert_eq!(parse(stream.as_bytes(), 4096), expected);
    }
}
