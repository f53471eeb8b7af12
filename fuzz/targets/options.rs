//! Any text as `GUARDER_OPTIONS`.

#![no_main]

use guarder::Options;

libfuzzer_sys::fuzz_target!(|text: &[u8]| match Options::new().parse(text) {
    Ok(options) => {
        let again = options.parse(text).unwrap();
        assert_eq!(again, options, "saying it twice changed something");
        let shouted = Options::new().parse(&text.to_ascii_uppercase()).unwrap();
        let same_paths = |it: Options| it.log_to("/a").profile_to("/b").leak_suppressions("/c");
        let [shouted, options] = [shouted, options].map(same_paths);
        assert_eq!(shouted, options, "letter case mattered outside a path");
    }
    Err(mistake) => {
        let message = mistake.to_string();
        let is_printable = |byte| matches!(byte, b' '..=b'~');
        assert!(message.len() < 512 && message.bytes().all(is_printable));
        assert!(Options::strict().parse(text).is_err(), "the base mattered");
    }
});
