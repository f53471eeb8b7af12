#[test]
fn integration() {
    tested::write();
}
