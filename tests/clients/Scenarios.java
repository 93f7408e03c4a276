import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.PrintStream;
import java.math.BigDecimal;
import java.sql.*;
import java.util.*;

/** What programs do with pgjdbc. Arguments: a method's name, the URL, the user and the password. */
public class Scenarios {
    static final String GENRES = "SELECT genre, count(*) FROM loans GROUP BY 1 ORDER BY 1";
    static final String FILTERED = """
        SELECT plan, date_trunc('year', taken_at)::date, date_trunc('year', taken_at),
               count(*), round(sum(fee), 2), ARRAY[count(*)]
        FROM loans JOIN members m ON m.id = member_id
        WHERE days > ? AND fee >= ? AND born < ? AND genre = ANY(?) AND plan = 'child'
        GROUP BY 1, 2, 3""";
    static final PrintStream out = new PrintStream(System.out, true, UTF_8);
    static Connection connection;

    public static void main(String[] arguments) throws Exception {
        try (Connection opened = DriverManager.getConnection(arguments[1], arguments[2], arguments[3])) {
            connection = opened;
            Scenarios.class.getDeclaredMethod(arguments[0]).invoke(null);
        }
    }

    static void browse() throws SQLException {
        DatabaseMetaData catalog = connection.getMetaData();
        print(catalog.getTables(null, "public", "%", new String[] {"TABLE"}), "TABLE_NAME", "REMARKS");
        for (String table : List.of("branches", "members", "loans")) {
            print(catalog.getColumns(null, "public", table, "%"),
                "COLUMN_NAME", "TYPE_NAME", "COLUMN_SIZE", "DECIMAL_DIGITS", "IS_NULLABLE", "REMARKS");
            print(catalog.getPrimaryKeys(null, "public", table), "PK_NAME", "COLUMN_NAME");
            print(catalog.getImportedKeys(null, "public", table), "FKCOLUMN_NAME", "PKTABLE_NAME", "FK_NAME");
            print(catalog.getIndexInfo(null, "public", table, true, false), "INDEX_NAME", "COLUMN_NAME");
        }
        print(connection.isValid(0), catalog.getSQLKeywords().isEmpty(), catalog.getMaxColumnNameLength());
    }

    static void describe() throws SQLException {
        for (String sql : List.of(FILTERED, "SELECT * FROM members")) {
            PreparedStatement statement = connection.prepareStatement(sql);
            ResultSetMetaData columns = statement.getMetaData();
            for (int at = 1; at <= columns.getColumnCount(); at++) {
                print(columns.getColumnLabel(at), columns.getColumnTypeName(at), columns.isNullable(at));
            }
            ParameterMetaData parameters = statement.getParameterMetaData();
            for (int at = 1; at <= parameters.getParameterCount(); at++) {
                print(parameters.getParameterTypeName(at));
            }
        }
    }

    static void repeat() throws SQLException {
        PreparedStatement statement = connection.prepareStatement(FILTERED);
        for (int run = 1; run <= 8; run++) {
            statement.setInt(1, run);
            statement.setBigDecimal(2, new BigDecimal("0.25"));
            statement.setDate(3, java.sql.Date.valueOf("1990-06-15"));
            statement.setArray(4, connection.createArrayOf("text", new String[] {"crime", "poetry"}));
            ResultSet rows = statement.executeQuery();
            // A count is 8 bytes long in binary, and shorter as text.
            while (rows.next()) {
                print(rows.getBytes(4).length == 8 ? "binary" : "text", rows.getString(1), rows.getDate(2),
                    rows.getTimestamp(3), rows.getLong(4), rows.getBigDecimal(5),
                    Arrays.toString((Object[]) rows.getArray(6).getArray()));
            }
        }
    }

    static void page() throws SQLException {
        connection.setAutoCommit(false);
        connection.setReadOnly(true);
        Statement statement = connection.createStatement();
        statement.setFetchSize(1);
        print(statement.executeQuery(GENRES));
        print(statement.executeQuery("SELECT * FROM branches ORDER BY id"));
        statement.setMaxRows(2);
        print(statement.executeQuery(GENRES));
        print(statement.executeQuery("SELECT * FROM branches ORDER BY id"));
        connection.commit();
    }

    static void notice() throws SQLException {
        Statement statement = connection.createStatement();
        statement.executeQuery(GENRES);
        print(statement.getWarnings().getMessage());
    }

    static void timeOut() throws SQLException {
        Statement statement = connection.createStatement();
        statement.setQueryTimeout(1);
        attempt(statement, GENRES);
        attempt(connection.createStatement(), "SELECT count(*) FROM members");
    }

    /** The statements come on standard input, with a zero byte between them. */
    static void replay() throws Exception {
        for (String sql : new String(System.in.readAllBytes(), UTF_8).split("\0")) {
            attempt(connection.createStatement(), sql);
            print("END");
        }
    }

    static void attempt(Statement statement, String sql) {
        try {
            if (statement.execute(sql)) {
                print(statement.getResultSet());
            }
        } catch (SQLException error) {
            print("ERROR", error.getSQLState());
        }
    }

    /** The named columns, or else all of them. */
    static void print(ResultSet rows, String... names) throws SQLException {
        while (rows.next()) {
            Object[] values = new Object[names.length > 0 ? names.length : rows.getMetaData().getColumnCount()];
            for (int at = 0; at < values.length; at++) {
                values[at] = rows.getString(names.length > 0 ? rows.findColumn(names[at]) : at + 1);
            }
            print(values);
        }
    }

    static void print(Object... values) {
        out.println(String.join("\t", Arrays.stream(values).map(String::valueOf).toList()));
    }
}
