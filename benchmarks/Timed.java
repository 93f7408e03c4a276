import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.FileInputStream;
import java.io.OutputStream;
import java.sql.*;
import org.postgresql.PGConnection;
import org.postgresql.copy.CopyManager;

/**
 * Prints the milliseconds that each statement on standard input takes through pgjdbc, for drivers.py.
 * Arguments: the URL, the user, the password, the fetch size, and the file that COPY FROM sends.
 */
public class Timed {
    public static void main(String[] arguments) throws Exception {
        try (Connection connection = DriverManager.getConnection(arguments[0], arguments[1], arguments[2])) {
            int fetchSize = Integer.parseInt(arguments[3]);
            connection.setAutoCommit(fetchSize == 0);  // The driver fetches in parts only in a transaction.
            CopyManager copy = connection.unwrap(PGConnection.class).getCopyAPI();
            for (String sql : new String(System.in.readAllBytes(), UTF_8).split("\0")) {
                long start = System.nanoTime();
                if (sql.endsWith("FROM STDIN")) {
                    try (FileInputStream rows = new FileInputStream(arguments[4])) {
                        copy.copyIn(sql, rows);
                    }
                } else if (sql.endsWith("TO STDOUT")) {
                    copy.copyOut(sql, OutputStream.nullOutputStream());
                } else {
                    read(connection, sql, fetchSize);
                }
                System.out.println((System.nanoTime() - start) / 1e6);
            }
        }
    }

    static void read(Connection connection, String sql, int fetchSize) throws SQLException {
        try (Statement statement = connection.createStatement()) {
            statement.setFetchSize(fetchSize);
            if (statement.execute(sql)) {
                ResultSet rows = statement.getResultSet();
                int columns = rows.getMetaData().getColumnCount();
                while (rows.next()) {
                    for (int at = 1; at <= columns; at++) {
                        rows.getObject(at);
                    }
                }
            }
        }
    }
}
