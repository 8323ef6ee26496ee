//! Keeps text from running as a formula in a spreadsheet.

/// Quotes text that a spreadsheet would run as a formula, even one that splits cells at `;`.
pub fn escape_formulas(text: String) -> String {
    let mut safe = String::with_capacity(text.len());
    let mut may_start_cell = true;
    for c in text.chars() {
        if may_start_cell && matches!(c, '=' | '+' | '-' | '@') {
            safe.push('\'');
        }
        safe.push(c);
        may_start_cell = c == ';' || may_start_cell && (c.is_whitespace() || c == '"');
    }
    safe
}

/// Undoes `escape_formulas`, for text with no spaces or double quotes, such as a URL.
pub fn unescape_formulas(text: &mut String) {
    if text.contains('\'') {
        let with_start = ['=', '+', '-', '@']
            .iter()
            .fold(format!(";{text}"), |text, c| text.replace(&format!(";'{c}"), &format!(";{c}")));
        *text = with_start[1..].into();
    }
}
