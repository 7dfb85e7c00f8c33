//! SQL functions: arguments and result columns, both matched by name.
//!
//! An argument that the SQL lacks reads as NULL, and a result's field that has no column is
//! dropped. So a new library can serve a database whose extension has not been updated yet.

use crate::pg::Oid;
use crate::pg::catalog::extension;
use crate::pg::runtime::error::{self, Code, Error};
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::runtime::text;
use model::pattern::LONGEST;
use pgrx::pg_sys::{self, Datum, FunctionCallInfo};
use serde::Serialize;
use serde_json::Value;
use std::ptr::null_mut;
use std::time::Duration;

/// Exports `$body: fn(&Call)` as the C function `$symbol`.
macro_rules! sql_function {
    ($symbol:literal, $body:path) => {
        #[allow(unsafe_code)]
        const _: () = {
            use pgrx::pg_sys::{Datum, FunctionCallInfo, Pg_finfo_record};

            #[unsafe(export_name = concat!("pg_finfo_", $symbol))]
            extern "C" fn info() -> &'static Pg_finfo_record {
                &Pg_finfo_record { api_version: 1 }
            }

            #[unsafe(export_name = $symbol)]
            unsafe extern "C-unwind" fn call(info: FunctionCallInfo) -> Datum {
                // SAFETY: the function manager calls this, and the frame owns nothing.
                unsafe { $crate::pg::sql::call::Call::dispatch(info, $body) }
            }
        };
    };
}

pub(crate) use sql_function;

pub struct Call {
    info: FunctionCallInfo,
    arguments: Vec<(String, Oid)>,
}

impl Call {
    /// # Safety
    /// For `sql_function!` only.
    pub unsafe fn dispatch(info: FunctionCallInfo, body: fn(&Call)) -> Datum {
        // SAFETY: the caller's frame owns nothing, and `info` describes a call by OID.
        unsafe {
            error::entry(|| {
                let function = (*(*info).flinfo).fn_oid;
                extension::hold_for_call(function);
                body(&Call { info, arguments: arguments(function) });
            });
        }
        Datum::from(0)
    }

    /// `None` if the argument is NULL.
    pub(in crate::pg) fn datum(&self, name: &str, expected: Oid) -> Option<Datum> {
        let Some(position) = self.arguments.iter().position(|(known, _)| known == name) else {
            debug_assert!(extension::older_version().is_some(), "there is no argument {name}");
            return None;
        };
        assert_eq!(self.arguments[position].1, expected, "the type of argument {name}");
        // SAFETY: the call's array has `nargs` entries.
        let argument = unsafe { (*self.info).args.as_slice((*self.info).nargs as usize) }[position];
        (!argument.isnull).then_some(argument.value)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.arguments.iter().map(|(name, _)| name.as_str())
    }

    pub fn bool(&self, name: &str) -> Option<bool> {
        self.datum(name, pg_sys::BOOLOID).map(|datum| datum.value() != 0)
    }

    pub fn int(&self, name: &str) -> Option<i32> {
        self.datum(name, pg_sys::INT4OID).map(|datum| datum.value() as i32)
    }

    pub fn bigint(&self, name: &str) -> Option<i64> {
        self.datum(name, pg_sys::INT8OID).map(|datum| datum.value() as i64)
    }

    pub fn float(&self, name: &str) -> Option<f64> {
        self.datum(name, pg_sys::FLOAT8OID).map(|datum| f64::from_bits(datum.value() as u64))
    }

    pub fn text(&self, name: &str) -> Option<String> {
        let datum = self.datum(name, pg_sys::TEXTOID)?;
        // SAFETY: the datum is text.
        Some(unsafe { read_text(name, datum) })
    }

    /// The elements of a `text[]`, each of which may be NULL.
    pub fn texts(&self, name: &str) -> Option<Vec<Option<String>>> {
        let datum = self.datum(name, pg_sys::TEXTARRAYOID)?;
        let (mut items, mut nulls, mut count) = (null_mut(), null_mut(), 0);
        // SAFETY: the datum is an array of text, and the server returns `count` of each.
        unsafe {
            let array = pg_sys::pg_detoast_datum(datum.cast_mut_ptr()).cast();
            let (kind, align) = (pg_sys::TEXTOID, pg_sys::TYPALIGN_INT as _);
            pg_sys::deconstruct_array(
                array, kind, -1, false, align, &mut items, &mut nulls, &mut count,
            );
            let read = |item: Datum| read_text(name, item);
            Some(
                (0..count as usize)
                    .map(|at| (!*nulls.add(at)).then(|| read(*items.add(at))))
                    .collect(),
            )
        }
    }

    /// A negative interval comes back as zero.
    pub fn interval(&self, name: &str) -> Option<Duration> {
        self.seconds(name).map(|seconds| Duration::from_secs_f64(seconds.max(0.0)))
    }

    /// An interval. A month is 30 days, as in comparisons.
    pub fn seconds(&self, name: &str) -> Option<f64> {
        let datum = self.datum(name, pg_sys::INTERVALOID)?;
        // SAFETY: an interval is passed by reference.
        let interval = unsafe { *datum.cast_mut_ptr::<pg_sys::Interval>() };
        let days = f64::from(interval.month) * 30.0 + f64::from(interval.day);
        Some(days * 86_400.0 + interval.time as f64 / 1e6)
    }

    /// An argument of any type, as a literal of SQL.
    pub fn literal(&self, name: &str) -> Option<String> {
        let kind = self.arguments.iter().find(|(known, _)| known == name)?.1;
        let (datum, mut output, mut is_long) = (self.datum(name, kind)?, Oid::INVALID, false);
        // SAFETY: the datum is of that type, whose output function returns a C string.
        unsafe {
            pg_sys::getTypeOutputInfo(kind, &mut output, &mut is_long);
            Some(text::from_server(pg_sys::quote_literal_cstr(pg_sys::OidOutputFunctionCall(
                output, datum,
            ))))
        }
    }

    pub fn oid(&self, name: &str) -> Option<Oid> {
        self.datum(name, pg_sys::OIDOID).map(|datum| Oid::from(datum.value() as u32))
    }

    /// The argument `rel`.
    pub fn relation_if_any(&self) -> Option<Oid> {
        self.datum("rel", pg_sys::REGCLASSOID).map(|datum| Oid::from(datum.value() as u32))
    }

    /// The same, for a function that requires it.
    pub fn relation(&self) -> Oid {
        self.relation_if_any().unwrap_or_else(|| {
            let hint = "Name a table, as in 'public.orders'.";
            Error::new(Code::ERRCODE_NULL_VALUE_NOT_ALLOWED, "the table is NULL", hint).raise()
        })
    }

    /// Whether this is a `CALL` from a place where a procedure may commit.
    pub fn may_commit(&self) -> bool {
        // SAFETY: the context is null or a node, and its tag is checked before the cast.
        unsafe {
            let context = (*self.info).context;
            !context.is_null()
                && (*context).type_ == pg_sys::NodeTag::T_CallContext
                && !(*context.cast::<pg_sys::CallContext>()).atomic
        }
    }

    /// Starts the result of a function that returns a set of rows. Call it once.
    pub fn rows(&self) -> Rows {
        self.result(0)
    }

    /// Gives the whole result of a function that returns `SETOF text`.
    pub fn lines(&self, lines: Vec<String>) {
        let mut rows = self.result(pg_sys::MAT_SRF_USE_EXPECTED_DESC);
        let column = rows.columns[0].0.clone();
        lines.into_iter().for_each(|line| rows.push(&serde_json::json!({ &column: line })));
    }

    fn result(&self, flags: u32) -> Rows {
        // SAFETY: the server checks that a set is allowed here, and then fills in `result`.
        unsafe {
            pg_sys::InitMaterializedSRF(self.info, flags);
            let result = &*(*self.info).resultinfo.cast::<pg_sys::ReturnSetInfo>();
            let columns = (pgrx::PgTupleDesc::from_pg_unchecked(result.setDesc).iter())
                .map(|column| (column.name().to_owned(), column.atttypid))
                .collect();
            Rows { store: result.setResult, shape: result.setDesc, columns }
        }
    }
}

/// No argument needs more than a pattern does, so longer text is refused before it is copied.
///
/// # Safety
/// `datum` is text.
unsafe fn read_text(argument: &str, datum: Datum) -> String {
    // SAFETY: the caller's promise. The slice is detoasted, and lives until the call ends.
    let bytes = unsafe {
        let start = pg_sys::pg_detoast_datum_slice(datum.cast_mut_ptr(), 0, LONGEST as i32 + 1);
        pgrx::varlena_to_byte_slice(start)
    };
    if bytes.len() > LONGEST {
        let message = format!("\"{}\" in {argument} is too long", text::excerpt(bytes));
        Error::bad_argument(message, format!("The limit is {LONGEST} bytes.")).raise();
    }
    text::from_bytes(bytes)
}

fn arguments(function: Oid) -> Vec<(String, Oid)> {
    // SAFETY: the running function's catalog row is pinned while its arrays are copied out.
    unsafe {
        let cache = pg_sys::SysCacheIdentifier::PROCOID as i32;
        let row = pg_sys::SearchSysCache1(cache, function.into());
        assert!(!row.is_null(), "the function was dropped");
        let (mut types, mut names, mut modes) = (null_mut(), null_mut(), null_mut());
        let count = pg_sys::get_func_arg_info(row, &mut types, &mut names, &mut modes);
        pg_sys::ReleaseSysCache(row);
        (0..if names.is_null() { 0 } else { count as usize })
            .map(|at| (text::from_server(*names.add(at)), *types.add(at)))
            .collect()
    }
}

/// A function's result. Beyond `work_mem` it spills to disk.
pub struct Rows {
    store: *mut pg_sys::Tuplestorestate,
    shape: pg_sys::TupleDesc,
    columns: Vec<(String, Oid)>,
}

impl Rows {
    /// Fills each column from the field of its name. An OID stands for a `regclass`.
    pub fn push(&mut self, row: &impl Serialize) {
        let row = serde_json::to_value(row).expect("rows are plain data");
        in_scratch_memory(|| {
            let (mut datums, mut nulls): (Vec<Datum>, Vec<bool>) = (self.columns.iter())
                .map(|(name, column_type)| match &row[name] {
                    Value::Null => (Datum::from(0), true),
                    value => (to_datum(value, *column_type), false),
                })
                .unzip();
            // SAFETY: there is one datum of the right type for each column; the store copies them.
            unsafe {
                let (datums, nulls) = (datums.as_mut_ptr(), nulls.as_mut_ptr());
                pg_sys::tuplestore_putvalues(self.store, self.shape, datums, nulls);
            }
        });
    }
}

/// Goes through the type's input function, except for the commonest cases.
pub(in crate::pg) fn to_datum(value: &Value, target: Oid) -> Datum {
    let literal = match (value, value.as_i64()) {
        // A time is in microseconds, by the server's clock.
        (_, Some(number)) if [pg_sys::INT8OID, pg_sys::TIMESTAMPTZOID].contains(&target) => {
            return Datum::from(number);
        }
        (_, Some(number)) if target == pg_sys::OIDOID => return Datum::from(number as u32),
        (Value::Bool(flag), _) if target == pg_sys::BOOLOID => return Datum::from(*flag),
        (Value::String(string), _) if target == pg_sys::TEXTOID => {
            // SAFETY: copies a C string.
            return unsafe { pg_sys::cstring_to_text(text::to_server(string).as_ptr()) }.into();
        }
        _ if target == pg_sys::JSONBOID => value.to_string(),
        (Value::String(text), _) => return parse(text, target),
        (Value::Array(items), _) => {
            let quote = |item: &Value| match item {
                Value::String(text) => {
                    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
                }
                other => other.to_string(),
            };
            format!("{{{}}}", items.iter().map(quote).collect::<Vec<_>>().join(","))
        }
        _ => value.to_string(),
    };
    parse(&literal, target)
}

pub(in crate::pg) fn parse(literal: &str, target: Oid) -> Datum {
    let literal = text::to_server(literal);
    let (mut input, mut parameter) = (pg_sys::InvalidOid, pg_sys::InvalidOid);
    // SAFETY: an input function checks its C string, and returns a datum of its own type.
    unsafe {
        pg_sys::getTypeInputInfo(target, &mut input, &mut parameter);
        pg_sys::OidInputFunctionCall(input, literal.as_ptr().cast_mut(), parameter, -1)
    }
}
